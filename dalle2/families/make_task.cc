#include "dalle2/families/make_task.h"

#include "dalle2/base/status.h"
#include "dalle2/config/fields.h"
#include "dalle2/families/bucket_shapes.h"
#include "dalle2/families/python_format.h"
#include "dalle2/families/registry.h"
#include "dalle2/families/repa.h"
#include "dalle2/families/training_data.h"
#include "dalle2/training/fine_tuning.h"
#include "dalle2/training/monitor.h"
#include "dalle2/training/plan.h"

namespace dalle2 {

absl::StatusOr<Task> MakeTask(const Config& config, at::Device device) {
  RETURN_IF_ERROR(CheckBounds(config));
  const std::shared_ptr<const Family> family = MakeFamily(config);
  // If there is no model at all, that is the error to show.
  if (!family->name().empty()) RETURN_IF_ERROR(CheckTrainConfig(config));
  ASSIGN_OR_RETURN(Task task, family->MakeModel(device));
  // The task's config has the model's defaults written out.
  RETURN_IF_ERROR(AddTrainingData(MakeFamily(task.config), task));
  RETURN_IF_ERROR(FitTaskToBuckets(*MakeFamily(task.config), task));
  if (const auto blocks = std::ssize(task.network.blocks()); config.parallel().pipeline_stages() > blocks) {
    return BadInput("parallel.pipeline_stages is ", config.parallel().pipeline_stages(), ", and the network has only ",
                    blocks, " blocks. Lower it.");
  }
  if (!task.generate && !ConfiguredScores(config.evaluate()).empty())
    return BadInput(
        "this model generates no images for the evaluate section to score. Leave that out, or in a recipe give it to "
        "the "
        "stages that do.");
  RETURN_IF_ERROR(CheckEvaluateConfig(config.evaluate(), config.data().image_size()));
  RETURN_IF_ERROR(CheckFineTuning(config, task.network));
  RETURN_IF_ERROR(PlateauMonitor::Create(task).status());
  task.given = config;
  task.remake = [config](at::Device other) { return MakeTask(config, other).value(); };
  return task;
}

absl::StatusOr<ModelLayout> LayOut(const Config& config) {
  ASSIGN_OR_RETURN(const Task task, MakeTask(WithoutRepa(config), at::kCPU));
  ModelLayout layout = {.config = task.config};
  for (const auto& [name, parameter] : task.network.Parameters()) layout.shapes[name] = parameter->shape;
  MakeFamily(config)->Python().Describe(task, layout);
  return layout;
}

}  // namespace dalle2
