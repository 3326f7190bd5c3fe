#include "dalle2/tasks/task_factory.h"

#include "dalle2/base/status.h"
#include "dalle2/config/fields.h"
#include "dalle2/model/dalle/transformer.h"
#include "dalle2/model/prior/prior.h"
#include "dalle2/model/unet/decoder.h"
#include "dalle2/model/vae/kinds.h"
#include "dalle2/tasks/clip_task.h"
#include "dalle2/tasks/dalle_task.h"
#include "dalle2/tasks/decoder_task.h"
#include "dalle2/tasks/imagen_task.h"
#include "dalle2/tasks/prior_task.h"
#include "dalle2/tasks/vae_task.h"
#include "dalle2/training/monitor.h"
#include "dalle2/training/plan.h"

namespace dalle2 {

absl::StatusOr<Task> MakeTask(const Config& config, at::Device device) {
  RETURN_IF_ERROR(CheckBounds(config));
  if (config.model_case() == Config::MODEL_NOT_SET)
    return BadInput("the config has no model. Add a section decoder { ... }, prior, clip, vae, dalle or imagen.");
  RETURN_IF_ERROR(CheckTrainConfig(config));
  const std::map<Config::ModelCase, absl::StatusOr<Task> (*)(const Config&, at::Device)> makers = {
      {Config::kDecoder, MakeDecoderTask}, {Config::kPrior, MakePriorTask}, {Config::kClip, MakeClipTask},
      {Config::kVae, MakeVaeTask},         {Config::kDalle, MakeDalleTask}, {Config::kImagen, MakeImagenTask}};
  ASSIGN_OR_RETURN(Task task, makers.at(config.model_case())(config, device));
  if (const auto blocks = std::ssize(task.network.blocks()); config.parallel().pipeline_stages() > blocks) {
    return BadInput("parallel.pipeline_stages is ", config.parallel().pipeline_stages(), ", and the network has only ",
                    blocks, " blocks. Lower it.");
  }
  if (!task.draw && !ScoresOf(config.evaluate()).empty())
    return BadInput(
        "this model draws no pictures for the evaluate section to score. Leave that out, or in a recipe give it to the "
        "stages that draw.");
  RETURN_IF_ERROR(CheckEvaluateConfig(config.evaluate(), config.data().image_size()));
  RETURN_IF_ERROR(Monitor::Create(task).status());
  task.remake = [config](at::Device other) { return MakeTask(config, other).value(); };
  return task;
}

SampleSpec SpecOf(const Config& config) {
  if (config.has_decoder()) return SpecOf(config.decoder());
  if (config.has_prior()) return SpecOf(config.prior());
  if (config.has_vae()) return SpecOf(config.vae());
  if (config.has_dalle()) return SpecOf(config.dalle(), config.data());
  if (config.has_imagen()) return SpecOf(config.imagen());
  return config.has_clip() ? SpecOf(config.clip()) : SampleSpec{.image_embed_dim = SampleSpec::kAsStored};
}

absl::StatusOr<ModelLayout> LayOut(const Config& config) {
  if (config.vae().has_openai() || config.vae().has_vqgan()) {
    ASSIGN_OR_RETURN(const std::unique_ptr<Vae> vae, MakeVae(config.vae()));
    ModelLayout layout = {.config = config};
    for (const auto& [name, parameter] : vae->Parameters()) layout.shapes[name] = parameter->shape;
    return layout;
  }
  ASSIGN_OR_RETURN(const Task task, MakeTask(config, at::kCPU));
  ModelLayout layout = {.config = task.config};
  for (const auto& [name, parameter] : task.network.Parameters()) layout.shapes[name] = parameter->shape;
  const auto add_schedule = [&](const DiffusionProcess& process) {
    for (int t = 0; t < process.config().timesteps(); ++t) layout.alpha_bar.push_back(process.alpha_bar(t));
  };
  if (config.has_prior()) add_schedule(static_cast<const Prior&>(*task.objective).process());
  if (config.has_decoder()) add_schedule(static_cast<const Decoder&>(*task.objective).process());
  if (config.has_dalle()) layout.aliases = DalleAliases(task.config.dalle());
  if (config.has_imagen()) layout.python_only = UnusedInPython(task.config.imagen());
  return layout;
}

}  // namespace dalle2
