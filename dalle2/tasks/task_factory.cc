#include "dalle2/tasks/task_factory.h"

#include "dalle2/base/status.h"
#include "dalle2/config/fields.h"
#include "dalle2/data/shapes.h"
#include "dalle2/tasks/decoder_task.h"
#include "dalle2/training/plan.h"

namespace dalle2 {

absl::StatusOr<Task> MakeTask(const Config& config, at::Device device) {
  RETURN_IF_ERROR(CheckBounds(config));
  if (!config.has_decoder()) return BadInput("the config has no model. Add a decoder { ... } section.");
  RETURN_IF_ERROR(CheckTrainConfig(config));
  return MakeDecoderTask(config, device);
}

bool IsBuiltInData(std::string_view url) { return url == kShapesUrl; }

}  // namespace dalle2
