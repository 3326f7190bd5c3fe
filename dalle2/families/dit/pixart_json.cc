#include "dalle2/families/dit/pixart_json.h"

#include <map>

#include "dalle2/base/status.h"
#include "dalle2/config/fields.h"
#include "dalle2/diffusion/process.h"
#include "dalle2/model/dit/layers.h"
#include "dalle2/model/dit/transformer.h"

namespace dalle2 {
namespace {

constexpr const char* kScheduler = "DPMSolverMultistepScheduler";
// diffusers tells a transformer the image's size only if it has this sample_size.
constexpr int kSampleSizeWithConditions = 128;
// As the largest divisor of dynamic thresholding, it is no limit.
constexpr double kNoLimit = 1e9;

const std::map<DiffusionConfig::Prediction, std::string>& PredictionNames() {
  static const std::map<DiffusionConfig::Prediction, std::string> names = {{DiffusionConfig::noise, "epsilon"},
                                                                           {DiffusionConfig::x_start, "sample"},
                                                                           {DiffusionConfig::v, "v_prediction"},
                                                                           {DiffusionConfig::flow, "flow_prediction"}};
  return names;
}

const std::map<DiffusionConfig::Schedule, std::string>& ScheduleNames() {
  static const std::map<DiffusionConfig::Schedule, std::string> names = {
      {DiffusionConfig::linear, "linear"},
      {DiffusionConfig::quadratic, "scaled_linear"},
      {DiffusionConfig::cosine, "squaredcos_cap_v2"}};
  return names;
}

// diffusers writes null for a key that is not set.
Json ValueOf(const Json& json, const std::string& key, const Json& absent) {
  return json.contains(key) && !json[key].is_null() ? json[key] : absent;
}

// Sets our `field` to the key's value, or else to diffusers' default.
absl::Status Take(const Json& json, const std::string& key, const Json& absent, const std::string& field,
                  DitConfig& config) {
  const Json value = ValueOf(json, key, absent);
  return At(key, SetField(field, value.is_string() ? value.get<std::string>() : value.dump(), config));
}

template <typename Enum>
absl::StatusOr<Enum> Named(const std::map<Enum, std::string>& names, const Json& json, const std::string& key,
                           const Json& absent) {
  for (const auto& [value, name] : names) {
    if (ValueOf(json, key, absent) == name) return value;
  }
  return BadInput("its ", key, " is ", ValueOf(json, key, absent).dump(), ", which dalle2 does not have.");
}

// A phrase for each key whose value is not that of `usual`.
std::vector<std::string> Departures(const Json& json, const Json& usual) {
  std::vector<std::string> found;
  for (const auto& [key, value] : usual.items()) {
    if (ValueOf(json, key, value) != value) found.push_back(absl::StrCat(key, " is ", json[key].dump().substr(0, 40)));
  }
  return found;
}

absl::Status RequireUsual(const Json& json, const Json& usual) {
  const std::vector<std::string> found = Departures(json, usual);
  return found.empty() ? absl::OkStatus() : BadInput("its ", found[0], ", which dalle2 does not have.");
}

// The keys that have one value in all PixArt models.
Json FixedKeys(const DitTransformerConfig& transformer) {
  return {{"activation_fn", "gelu-approximate"},
          {"norm_type", "ada_norm_single"},
          {"norm_elementwise_affine", false},
          {"attention_type", "default"},
          {"cross_attention_dim", WidthOf(transformer)}};
}

absl::Status ReadNoiseSchedule(const Json& json, DitConfig& config) {
  DiffusionConfig& diffusion = *config.mutable_diffusion();
  RETURN_IF_ERROR(RequireUsual(
      json, {{"trained_betas", nullptr}, {"rescale_betas_zero_snr", false}, {"use_dynamic_shifting", false}}));
  RETURN_IF_ERROR(Take(json, "num_train_timesteps", 1000, "diffusion.timesteps", config));
  ASSIGN_OR_RETURN(const DiffusionConfig::Prediction prediction,
                   Named(PredictionNames(), json, "prediction_type", "epsilon"));
  diffusion.set_prediction(prediction);
  if (ValueOf(json, "use_flow_sigmas", false) != (prediction == DiffusionConfig::flow))
    return BadInput("its use_flow_sigmas and its prediction_type do not agree on whether this is flow matching.");
  if (prediction == DiffusionConfig::flow) return Take(json, "flow_shift", 1, "diffusion.flow_shift", config);
  ASSIGN_OR_RETURN(const DiffusionConfig::Schedule schedule, Named(ScheduleNames(), json, "beta_schedule", "linear"));
  diffusion.set_beta_schedule(schedule);
  if (schedule == DiffusionConfig::cosine) return absl::OkStatus();
  RETURN_IF_ERROR(Take(json, "beta_start", 0.0001, "diffusion.beta_start", config));
  return Take(json, "beta_end", 0.02, "diffusion.beta_end", config);
}

}  // namespace

Json TransformerJson(const DitConfig& resolved) {
  const DitTransformerConfig& transformer = resolved.transformer();
  const int patch = transformer.patch_size();
  const int sample_size =
      transformer.use_additional_conditions() ? kSampleSizeWithConditions : transformer.sample_size();
  // With another sample_size, another interpolation_scale gives the same positions.
  const int span = sample_size / patch;
  const int own_span = transformer.sample_size() / patch;
  Json json = {{"_class_name", "PixArtTransformer2DModel"},
               {"num_layers", transformer.num_layers()},
               {"num_attention_heads", transformer.num_attention_heads()},
               {"attention_head_dim", transformer.attention_head_dim()},
               {"in_channels", transformer.in_channels()},
               {"out_channels", OutputChannelsOf(resolved)},
               {"patch_size", patch},
               {"caption_channels", transformer.caption_channels()},
               {"attention_bias", transformer.attention_bias()},
               {"norm_eps", transformer.norm_eps()},
               {"sample_size", sample_size},
               {"interpolation_scale", transformer.interpolation_scale() * span / own_span},
               {"use_additional_conditions", transformer.use_additional_conditions()}};
  json.update(FixedKeys(transformer));
  return json;
}

Json SchedulerJson(const DitConfig& resolved) {
  const DiffusionConfig& diffusion = resolved.diffusion();
  const DitSamplerConfig& sampler = resolved.sampler();
  Json json = {{"_class_name", kScheduler},
               {"num_train_timesteps", diffusion.timesteps()},
               {"prediction_type", PredictionNames().at(diffusion.prediction())},
               {"algorithm_type", "dpmsolver++"},
               {"solver_type", "midpoint"},
               {"solver_order", sampler.solver() == DitSamplerConfig::ddim ? 1 : 2},
               {"final_sigmas_type", "zero"},
               {"timestep_spacing", DitSamplerConfig::Spacing_Name(sampler.timestep_spacing())}};
  if (!resolved.has_latent()) {
    // Thresholding that never divides by more than 1 is clipping.
    json.update({{"thresholding", true},
                 {"dynamic_thresholding_ratio", sampler.dynamic_thresholding_percentile()},
                 {"sample_max_value", sampler.dynamic_thresholding() ? kNoLimit : 1.0}});
  }
  if (diffusion.prediction() == DiffusionConfig::flow) {
    json["use_flow_sigmas"] = true;
    json["flow_shift"] = sampler.has_flow_shift() ? sampler.flow_shift() : diffusion.flow_shift();
    return json;
  }
  const std::vector<double> betas = Betas(diffusion);
  if (!ScheduleNames().contains(diffusion.beta_schedule())) {
    json["trained_betas"] = betas;
    return json;
  }
  json["beta_schedule"] = ScheduleNames().at(diffusion.beta_schedule());
  if (diffusion.beta_schedule() == DiffusionConfig::cosine) return json;
  json["beta_start"] = diffusion.has_beta_start() ? diffusion.beta_start() : betas.front();
  json["beta_end"] = diffusion.has_beta_end() ? diffusion.beta_end() : betas.back();
  return json;
}

absl::Status ReadTransformerJson(const Json& json, DitConfig& config, std::vector<std::string>& notes) {
  // PixArt's published models were saved before they had a class of their own.
  const Json name = ValueOf(json, "_class_name", nullptr);
  if (name != "PixArtTransformer2DModel" && name != "Transformer2DModel")
    return BadInput("it is a ", name.dump(), ", and only PixArtTransformer2DModel can be imported.");
  if (ValueOf(json, "caption_channels", nullptr).is_null())
    return BadInput("it has no caption_channels, and only a transformer with a caption projection can be imported.");
  const Json defaults = {{"num_layers", 28},       {"num_attention_heads", 16}, {"attention_head_dim", 72},
                         {"in_channels", 4},       {"patch_size", 2},           {"caption_channels", nullptr},
                         {"attention_bias", true}, {"norm_eps", 1e-6},          {"sample_size", 128}};
  for (const auto& [key, absent] : defaults.items())
    RETURN_IF_ERROR(Take(json, key, absent, "transformer." + key, config));
  const DitTransformerConfig& transformer = config.transformer();
  RETURN_IF_ERROR(Take(json, "interpolation_scale", std::max(transformer.sample_size() / 64, 1),
                       "transformer.interpolation_scale", config));
  RETURN_IF_ERROR(Take(json, "use_additional_conditions", transformer.sample_size() == kSampleSizeWithConditions,
                       "transformer.use_additional_conditions", config));
  RETURN_IF_ERROR(CheckBounds(config));
  RETURN_IF_ERROR(RequireUsual(json, FixedKeys(transformer)));
  RETURN_IF_ERROR(RequireUsual(json, {{"only_cross_attention", false}, {"double_self_attention", false}}));

  const Json out_channels = ValueOf(json, "out_channels", transformer.in_channels());
  config.mutable_diffusion()->set_learned_variance(out_channels != transformer.in_channels());
  if (out_channels != OutputChannelsOf(config))
    return BadInput("its out_channels is ", out_channels.dump(), ", and must be in_channels or twice that.");
  if (ValueOf(json, "dropout", 0) != 0) notes.emplace_back("its transformer has dropout, and trains here without it.");
  return absl::OkStatus();
}

absl::Status ReadSchedulerJson(const Json& json, DitConfig& config, std::vector<std::string>& notes) {
  const Json name = ValueOf(json, "_class_name", kScheduler);
  // Such a scheduler's config does not say so in prediction_type, and no PixArt pipeline can step with it.
  if (!name.is_string() || name.get<std::string>().starts_with("FlowMatch"))
    return BadInput("it is a ", name.dump(), ". Save the pipeline with a ", kScheduler, " that has use_flow_sigmas.");
  RETURN_IF_ERROR(ReadNoiseSchedule(json, config));
  if (config.diffusion().prediction() != DiffusionConfig::flow)
    RETURN_IF_ERROR(Take(json, "timestep_spacing", "linspace", "sampler.timestep_spacing", config));
  DitSamplerConfig& sampler = *config.mutable_sampler();
  if (ValueOf(json, "solver_order", 2) == 1) sampler.set_solver(DitSamplerConfig::ddim);
  if (!config.has_latent() && ValueOf(json, "sample_max_value", 1) != 1) {
    sampler.set_dynamic_thresholding(true);
    RETURN_IF_ERROR(Take(json, "dynamic_thresholding_ratio", 0.995, "sampler.dynamic_thresholding_percentile", config));
  }
  const Json ours = {
      {"_class_name", kScheduler},   {"algorithm_type", "dpmsolver++"},
      {"solver_type", "midpoint"},   {"solver_order", sampler.solver() == DitSamplerConfig::ddim ? 1 : 2},
      {"final_sigmas_type", "zero"}, {"thresholding", !config.has_latent()},
      {"steps_offset", 0},           {"lambda_min_clipped", nullptr},
      {"use_karras_sigmas", false},  {"use_exponential_sigmas", false},
      {"use_beta_sigmas", false},    {"use_lu_lambdas", false}};
  for (const std::string& departure : Departures(json, ours)) {
    notes.push_back(
        absl::StrCat("its scheduler's ", departure,
                     ", which dit.sampler does not have. So the same noise gives a somewhat different image here."));
  }
  return absl::OkStatus();
}

}  // namespace dalle2
