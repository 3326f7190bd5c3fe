// ImagenFormat's export: a cascade as the config and the state_dict of imagen-pytorch's Imagen or ElucidatedImagen.

#include <cmath>

#include "dalle2/base/status.h"
#include "dalle2/compat/unet_weights.h"
#include "dalle2/families/imagen/imagen_format.h"

namespace dalle2 {
namespace {

Json ContinuousArguments(const ImagenConfig& imagen) {
  const ContinuousConfig& diffusion = imagen.diffusion();
  constexpr int kUsualSteps = 1000;
  return {{"timesteps", imagen.sampler().has_steps() ? imagen.sampler().steps() : kUsualSteps},
          {"noise_schedules", ContinuousConfig::Schedule_Name(diffusion.noise_schedule())},
          {"pred_objectives", DiffusionConfig::Prediction_Name(diffusion.pred_objective())},
          {"min_snr_loss_weight", diffusion.min_snr_loss_weight()},
          {"min_snr_gamma", diffusion.min_snr_gamma()}};
}

Json ElucidatedArguments(const ImagenConfig& imagen, ExportPlan& plan) {
  const ElucidatedConfig& elucidated = imagen.elucidated();
  constexpr int kUsualSteps = 32;
  Json arguments = {{"num_sample_steps", imagen.sampler().has_steps() ? imagen.sampler().steps() : kUsualSteps},
                    {"sigma_data", elucidated.sigma_data()},
                    {"P_mean", elucidated.p_mean()},
                    {"P_std", elucidated.p_std()},
                    {"sigma_min", elucidated.sigma_min()},
                    {"S_tmin", elucidated.s_tmin()},
                    {"S_noise", elucidated.s_noise()}};
  for (const auto& [key, value] : {std::pair{"sigma_max", elucidated.sigma_max()},
                                   {"rho", elucidated.rho()},
                                   {"S_churn", elucidated.s_churn()},
                                   {"S_tmax", elucidated.s_tmax()}}) {
    arguments[key] = std::ceil(value);
    if (std::ceil(value) != value)
      plan.warnings.push_back(absl::StrCat("Python's config takes whole numbers for ", key, ", so it is rounded up."));
  }
  return arguments;
}

// The arguments of Python's model that have a value for each stage. It sets the U-Nets' text and channels itself.
Json OwnArguments(const Config& config, ExportPlan& plan) {
  const ImagenConfig& imagen = config.imagen();
  Json arguments = {
      {"unets", FieldsAsJson(imagen.unet(), {"cond_on_text"})},
      {"image_sizes", config.data().image_size()},
      {"random_crop_sizes", imagen.upsampler().has_crop_size() ? Json(imagen.upsampler().crop_size()) : Json()},
      {"dynamic_thresholding", imagen.sampler().dynamic_thresholding()}};
  arguments.update(imagen.has_elucidated() ? ElucidatedArguments(imagen, plan) : ContinuousArguments(imagen));
  return arguments;
}

// Those that have one value for all stages, and that the weights depend on.
Json SharedArguments(const ImagenConfig& imagen) {
  const ImagenUnetConfig& unet = imagen.unet();
  Json arguments = {{"type", imagen.has_elucidated() ? "elucidated" : "original"},
                    {"channels", unet.channels()},
                    {"condition_on_text", unet.cond_on_text()}};
  if (unet.cond_on_text()) arguments["text_embed_dim"] = unet.text_embed_dim();
  if (imagen.has_upsampler())
    arguments["lowres_noise_schedule"] = ContinuousConfig::Schedule_Name(imagen.upsampler().noise_schedule());
  return arguments;
}

// Those that have one value for all stages, and are settings of training or of sampling.
Json SharedSettings(const ImagenConfig& imagen) {
  Json settings = Json::object();
  if (imagen.unet().cond_on_text()) settings["cond_drop_prob"] = imagen.cond_drop_prob();
  if (!imagen.has_elucidated()) settings["loss_type"] = DiffusionConfig::Loss_Name(imagen.diffusion().loss_type());
  if (imagen.sampler().dynamic_thresholding())
    settings["dynamic_thresholding_percentile"] = imagen.sampler().dynamic_thresholding_percentile();
  if (imagen.has_upsampler()) settings["lowres_sample_noise_level"] = imagen.upsampler().sample_noise_level();
  return settings;
}

// Python's last layers take `dim` channels from the way up, and as many from the stem, whatever those really have.
bool EndsWithDimChannels(const ImagenUnetConfig& unet) {
  const int from_levels = unet.memory_efficient() ? unet.init_dim() : unet.dim() * unet.dim_mults(0);
  if (!unet.init_conv_to_final_conv_residual()) return from_levels == unet.dim();
  return from_levels + unet.init_dim() == 2 * unet.dim();
}

void FindDifferences(const ImagenConfig& imagen, size_t stage, ExportPlan& plan) {
  const auto add_if = [&](bool holds, std::vector<std::string>& list, std::string_view what) {
    if (holds) list.push_back(absl::StrCat("U-Net ", stage + 1, " ", what));
  };
  add_if(imagen.unet().cross_embed_downsample(), plan.obstacles,
         "has imagen.unet.cross_embed_downsample, on which Python fails.");
  add_if(!EndsWithDimChannels(imagen.unet()), plan.obstacles,
         "has an imagen.unet.init_dim or dim_mults that give its last layers other than dim channels, on which Python "
         "fails.");
  add_if(imagen.diffusion().pred_objective() == DiffusionConfig::flow, plan.obstacles,
         "has imagen.diffusion.pred_objective=flow, and Python has no flow matching.");
  add_if(imagen.diffusion().has_logit_normal(), plan.warnings,
         "has imagen.diffusion.logit_normal, which Python's training lacks.");
  add_if(imagen.sampler().solver() != ImagenSamplerConfig::original, plan.warnings,
         "has an imagen.sampler.solver that Python lacks.");
  add_if(imagen.upsampler().max_noise_level() < 1, plan.warnings,
         "has imagen.upsampler.max_noise_level, which Python's training lacks.");
  add_if(imagen.has_elucidated() && imagen.has_upsampler(), plan.warnings,
         "is an elucidated upsampler. Python samples those with another noise condition than it trains them with, and "
         "we do not, so its images will differ from ours.");
}

}  // namespace

absl::StatusOr<ExportPlan> ImagenFormat::PlanExport(const PlanRequest& request) const {
  ExportPlan plan = {.package = "imagen-pytorch", .version = Version{2, 1, 0}};
  std::vector<Json> own;
  std::vector<Json> arguments;
  std::vector<Json> settings;
  for (const Config& config : request.stages) {
    FindDifferences(config.imagen(), own.size(), plan);
    own.push_back(OwnArguments(config, plan));
    arguments.push_back(SharedArguments(config.imagen()));
    settings.push_back(SharedSettings(config.imagen()));
  }
  Json section = ListsByKey(own);
  section.update(FirstByKey(arguments, plan.obstacles));
  section.update(FirstByKey(settings, plan.warnings));
  if (const std::string& t5 = request.stages[0].encoder().t5(); !t5.empty()) section["text_encoder_name"] = t5;
  const Json type = section["type"];
  section.erase("type");
  plan.config = {{"type", type}, {"imagen", section}};
  return plan;
}

absl::StatusOr<TensorMap> ImagenFormat::Export(const ExportRequest& request) const {
  return UnetStateDict(ImagenNames(request.layout, request.stage), request.weights);
}

}  // namespace dalle2
