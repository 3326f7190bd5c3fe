#include "dalle2/cli/imported_run.h"

#include "dalle2/base/status.h"
#include "dalle2/checkpoint/checkpoint.h"
#include "dalle2/checkpoint/history.h"
#include "dalle2/checkpoint/recipe_folder.h"
#include "dalle2/cli/command.h"
#include "dalle2/tasks/task_factory.h"
#include "dalle2/training/run_folder.h"
#include "dalle2/training/snapshots.h"
#include "dalle2/training/stepper.h"

namespace dalle2 {

absl::Status CheckUnused(const Path& folder) {
  ASSIGN_OR_RETURN(const std::optional<Config> earlier, ConfigOfRun(folder));
  return earlier || Exists(folder / kRecipeName)
             ? BadInput(folder.string(), " already holds a run. Give another --out.")
             : absl::OkStatus();
}

absl::Status WriteRun(ImportedStage stage) {
  ASSIGN_OR_RETURN(const File lock, LockRunFolder(stage.folder));
  Manifest manifest;
  manifest.set_build(BuildIdentity());
  manifest.set_step(stage.imported.step);
  *manifest.mutable_config() = stage.config;
  manifest.mutable_frozen()->Assign(stage.frozen.begin(), stage.frozen.end());
  stage.imported.state.merge(InitialTrainerState());
  RETURN_IF_ERROR(WriteResolvedConfig(stage.folder, stage.config));
  const std::unique_ptr<Communicator> alone = GroupOfOne();
  Saver saver(*alone, CheckpointHistory(stage.folder));
  saver.Begin(manifest, AsPieces(stage.imported.state), /*in_background=*/false);
  RETURN_IF_ERROR(saver.Finish());
  LOG(INFO) << "Imported step " << manifest.step() << " into " << stage.folder.string()
            << (stage.config.has_vae() ? ". encoder.vae can name it."
                                       : ". `sample` can use it, and `train` can go on with it.");
  return absl::OkStatus();
}

absl::StatusOr<std::pair<ModelLayout, TensorMap>> ReadForExport(const Path& checkpoint, bool averaged) {
  ASSIGN_OR_RETURN(CheckpointReader reader, CheckpointReader::Open(checkpoint));
  ASSIGN_OR_RETURN(ModelLayout layout, LayOut(reader.manifest().config()));
  TensorMap weights;
  for (const auto& [name, shape] : layout.shapes) weights[name] = at::empty(shape);
  ASSIGN_OR_RETURN(averaged, reader.ReadWeights(weights, averaged));
  LOG(INFO) << "Exporting the " << (averaged ? "EMA" : "live") << " weights of " << checkpoint.string() << ".";
  return std::pair(std::move(layout), std::move(weights));
}

}  // namespace dalle2
