#include "dalle2/conversion/write_run.h"

#include "absl/strings/str_format.h"
#include "dalle2/base/status.h"
#include "dalle2/checkpoint/checkpoint.h"
#include "dalle2/checkpoint/history.h"
#include "dalle2/checkpoint/recipe_folder.h"
#include "dalle2/config/fields.h"
#include "dalle2/families/registry.h"
#include "dalle2/training/run_folder.h"
#include "dalle2/training/stepper.h"

namespace dalle2 {
namespace {

constexpr size_t kPartBytes = 512 << 20;

absl::Status CheckUnused(const Path& folder) {
  ASSIGN_OR_RETURN(const std::optional<Config> earlier, ConfigOfRun(folder));
  if (earlier || Exists(folder / kRecipeName))
    return BadInput(folder.string(), " already holds a run. Give another --out.");
  return absl::OkStatus();
}

// A prior and a decoder may be imported into one recipe, one after the other. No stage may get lost by it.
absl::Status CheckFitsFolder(const Recipe& recipe, const Path& out) {
  if (Exists(out / kResolvedConfigName)) return BadInput(out.string(), " already holds a run. Give another --out.");
  const Path file = out / kRecipeName;
  if (!Exists(file)) return absl::OkStatus();
  ASSIGN_OR_RETURN(const std::string text, ReadFile(file));
  Recipe earlier;
  RETURN_IF_ERROR(ParseText(text, file.string(), earlier));
  for (const Recipe::Stage& stage : earlier.stage()) {
    if (std::ranges::count(recipe.stage(), stage.name(), &Recipe::Stage::name) > 0) continue;
    return BadInput(out.string(), " already holds another recipe, with the stage ", stage.name(),
                    ". Give another --out.");
  }
  return absl::OkStatus();
}

// Writes the tensors into files of about kPartBytes, and lists them in `manifest`.
absl::Status WriteParts(const Imported& imported, const Path& folder, Manifest& manifest) {
  TensorMap part = imported.state;
  part.merge(InitialTrainerState());
  int parts = 0;
  size_t bytes = 0;
  const auto flush = [&]() -> absl::Status {
    const std::string name = absl::StrFormat("part-%05d.safetensors", parts++);
    ASSIGN_OR_RETURN(const Manifest written, WriteTensors(folder, name, AsPieces(part)));
    manifest.mutable_tensors()->MergeFrom(written.tensors());
    part.clear();
    bytes = 0;
    return absl::OkStatus();
  };
  for (const auto& [name, read] : imported.in_file) {
    if (bytes >= kPartBytes) RETURN_IF_ERROR(flush());
    ASSIGN_OR_RETURN(part[name], read());
    bytes += part[name].nbytes();
  }
  return flush();
}

absl::Status WriteCheckpoint(const ImportedStage& stage, const CheckpointHistory& history, const std::string& build) {
  Manifest manifest;
  manifest.set_build(build);
  manifest.set_step(stage.imported.step);
  *manifest.mutable_config() = stage.config;
  manifest.mutable_frozen()->Assign(stage.frozen.begin(), stage.frozen.end());
  RETURN_IF_ERROR(history.Begin());
  RETURN_IF_ERROR(WriteParts(stage.imported, history.Draft(), manifest));
  RETURN_IF_ERROR(WriteManifest(history.Draft(), manifest));
  return history.Commit(manifest.step());
}

absl::Status WriteRun(const ImportedStage& stage, const std::string& build) {
  ASSIGN_OR_RETURN(const RunFolderLock lock, RunFolderLock::Take(stage.folder, "--out"));
  RETURN_IF_ERROR(WriteResolvedConfig(stage.folder, stage.given, stage.config));
  const CheckpointHistory history(stage.folder);
  if (absl::Status written = WriteCheckpoint(stage, history, build); !written.ok()) {
    RemoveTree(history.Draft()).IgnoreError();
    return written;
  }
  const bool is_autoencoder = MakeFamily(stage.config)->Traits().role == SamplingTraits::Role::kAutoencoder;
  LOG(INFO) << "Imported step " << stage.imported.step << " into " << stage.folder.string()
            << (is_autoencoder ? ". encoder.vae can name it."
                               : ". `sample` can use it, and `train` can go on with it.");
  return absl::OkStatus();
}

}  // namespace

absl::Status WriteRuns(const ImportedRuns& runs, const Path& out, const std::string& build) {
  for (const ImportedStage& stage : runs.stages) RETURN_IF_ERROR(CheckUnused(stage.folder));
  if (runs.recipe) {
    RETURN_IF_ERROR(CheckFitsFolder(*runs.recipe, out));
    RETURN_IF_ERROR(WriteRecipe(out, *runs.recipe));
  }
  for (const ImportedStage& stage : runs.stages) RETURN_IF_ERROR(WriteRun(stage, build));
  return absl::OkStatus();
}

}  // namespace dalle2
