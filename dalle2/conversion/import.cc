#include "dalle2/conversion/import.h"

#include "dalle2/base/status.h"
#include "dalle2/checkpoint/checkpoint.h"
#include "dalle2/checkpoint/history.h"
#include "dalle2/checkpoint/recipe_folder.h"
#include "dalle2/compat/unet_weights.h"
#include "dalle2/families/make_task.h"
#include "dalle2/families/python_format.h"
#include "dalle2/families/registry.h"
#include "dalle2/training/run_folder.h"
#include "dalle2/training/snapshots.h"
#include "dalle2/training/stepper.h"

namespace dalle2 {
namespace {

absl::Status CheckUnused(const Path& folder) {
  ASSIGN_OR_RETURN(const std::optional<Config> earlier, ConfigOfRun(folder));
  return earlier || Exists(folder / kRecipeName)
             ? BadInput(folder.string(), " already holds a run. Give another --out.")
             : absl::OkStatus();
}

// As a run with one checkpoint.
absl::Status WriteRun(ImportedStage stage, const std::string& build) {
  ASSIGN_OR_RETURN(const RunFolderLock lock, RunFolderLock::Take(stage.folder, "--out"));
  Manifest manifest;
  manifest.set_build(build);
  manifest.set_step(stage.imported.step);
  *manifest.mutable_config() = stage.config;
  manifest.mutable_frozen()->Assign(stage.frozen.begin(), stage.frozen.end());
  stage.imported.state.merge(InitialTrainerState());
  RETURN_IF_ERROR(WriteResolvedConfig(stage.folder, stage.given, stage.config));
  const std::unique_ptr<Communicator> alone = GroupOfOne();
  Saver saver(*alone, CheckpointHistory(stage.folder));
  saver.Begin(manifest, AsPieces(stage.imported.state), /*in_background=*/false);
  RETURN_IF_ERROR(saver.Finish());
  const bool is_autoencoder = MakeFamily(stage.config)->Traits().role == SamplingTraits::Role::kAutoencoder;
  LOG(INFO) << "Imported step " << manifest.step() << " into " << stage.folder.string()
            << (is_autoencoder ? ". encoder.vae can name it."
                               : ". `sample` can use it, and `train` can go on with it.");
  return absl::OkStatus();
}

// Makes a run of each of the recipe's stages that the file holds.
absl::StatusOr<ImportedRuns> ImportWithRecipe(const ImportRequest& request, const Recipe& recipe) {
  const std::string from = request.from.string();
  const TorchFile& file = *request.file;
  const bool single = recipe.stage(0).name().empty();
  ImportedRuns runs;
  if (!single) runs.recipe = recipe;
  for (const Recipe::Stage& stage : recipe.stage()) {
    const PythonFormat& format = MakeFamily(stage.config())->Python();
    if (!format.traits().imports_with_config) continue;
    // A single config is tried on any file, so that the error says what does not fit.
    if (!single && format.CountNetworks(file) == 0) continue;
    ASSIGN_OR_RETURN(const ModelLayout layout, LayOut(stage.config()));
    absl::StatusOr<Imported> imported = format.ImportWithConfig(file, layout, std::ssize(runs.stages));
    RETURN_IF_ERROR(At(from, imported.status()));
    runs.stages.push_back({single ? request.out : request.out / stage.name(), layout.config, *std::move(imported)});
    runs.stages.back().given = stage.config();
  }
  const int64_t unets = CountUnets(file);
  if (runs.stages.empty())
    return BadInput("--config has no ", unets > 0 ? "decoder" : "prior", " for ", from,
                    ". A CLIP needs no import: encoder.clip reads it as it is.");
  LOG_IF(WARNING, unets > std::ssize(runs.stages))
      << from << " holds " << unets << " U-Nets, and the config has only the first " << runs.stages.size() << ".";
  return runs;
}

absl::StatusOr<ImportedRuns> ReadRuns(const ImportRequest& request, const ImportOptions& options) {
  for (const std::shared_ptr<const Family>& family : AllFamilies()) {
    if (!family->Python().RecognizesWeights(request)) continue;
    absl::StatusOr<ImportedRuns> runs = family->Python().Import(request);
    RETURN_IF_ERROR(At(request.from.string(), runs.status()));
    return runs;
  }
  RETURN_IF_ERROR(request.file.status());
  ASSIGN_OR_RETURN(const Recipe recipe, options.load_recipe());
  return ImportWithRecipe(request, recipe);
}

}  // namespace

absl::Status ImportWeights(const ImportOptions& options) {
  // The imported tensors may be views of this file.
  const absl::StatusOr<TorchFile> file = TorchFile::Open(options.from);
  const ImportRequest request = {options.from, file, options.config, options.overrides, options.out, LayOut};
  ASSIGN_OR_RETURN(ImportedRuns runs, ReadRuns(request, options));
  for (const ImportedStage& stage : runs.stages) {
    for (const std::string& note : stage.imported.notes) LOG(WARNING) << options.from.string() << ": " << note;
    RETURN_IF_ERROR(CheckUnused(stage.folder));
  }
  if (runs.recipe) RETURN_IF_ERROR(WriteRecipe(options.out, *runs.recipe));
  for (ImportedStage& stage : runs.stages) RETURN_IF_ERROR(WriteRun(std::move(stage), options.build));
  return absl::OkStatus();
}

}  // namespace dalle2
