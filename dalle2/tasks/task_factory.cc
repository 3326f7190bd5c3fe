#include "dalle2/tasks/task_factory.h"

#include "dalle2/base/status.h"
#include "dalle2/config/fields.h"
#include "dalle2/model/prior/prior.h"
#include "dalle2/model/unet/decoder.h"
#include "dalle2/tasks/clip_task.h"
#include "dalle2/tasks/decoder_task.h"
#include "dalle2/tasks/prior_task.h"
#include "dalle2/training/plan.h"

namespace dalle2 {

absl::StatusOr<Task> MakeTask(const Config& config, at::Device device) {
  RETURN_IF_ERROR(CheckBounds(config));
  if (config.model_case() == Config::MODEL_NOT_SET)
    return BadInput("the config has no model. Add a section decoder { ... }, prior { ... } or clip { ... }.");
  RETURN_IF_ERROR(CheckTrainConfig(config));
  const auto make = config.has_clip() ? MakeClipTask : MakeDecoderTask;
  ASSIGN_OR_RETURN(Task task, (config.has_prior() ? MakePriorTask : make)(config, device));
  if (const auto blocks = std::ssize(task.network.blocks()); config.parallel().pipeline_stages() > blocks) {
    return BadInput("parallel.pipeline_stages is ", config.parallel().pipeline_stages(), ", and the network has only ",
                    blocks, " blocks. Lower it.");
  }
  task.on_host = [config] { return MakeTask(config, at::kCPU).value(); };
  return task;
}

SampleSpec SpecOf(const Config& config) {
  if (config.has_decoder()) return SpecOf(config.decoder());
  if (config.has_prior()) return SpecOf(config.prior());
  return config.has_clip() ? SpecOf(config.clip()) : SampleSpec{.image_embed_dim = SampleSpec::kAsStored};
}

absl::StatusOr<ModelLayout> LayOut(const Config& config) {
  ASSIGN_OR_RETURN(const Task task, MakeTask(config, at::kCPU));
  ModelLayout layout = {.config = task.config};
  for (const auto& [name, parameter] : task.network.Parameters()) layout.shapes[name] = parameter->shape;
  const auto add_schedule = [&](const DiffusionProcess& process) {
    for (int t = 0; t < process.config().timesteps(); ++t) layout.alpha_bar.push_back(process.alpha_bar(t));
  };
  if (config.has_prior()) add_schedule(static_cast<const Prior&>(*task.objective).process());
  if (config.has_decoder()) add_schedule(static_cast<const Decoder&>(*task.objective).process());
  return layout;
}

}  // namespace dalle2
