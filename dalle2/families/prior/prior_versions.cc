#include "dalle2/families/prior/prior_versions.h"

#include "dalle2/compat/dalle2_pytorch.h"

namespace dalle2 {
namespace {

using Net = PriorNetworkConfig;

// The version that brought each change.
constexpr Version kGainNorms = {0, 16, 0};
constexpr Version kBiasTimes1024 = {0, 16, 1};
constexpr Version kStableNorms = {0, 16, 2};
constexpr Version kOnlyLastNormStable = {0, 23, 3};  // And the bias times 128.
constexpr Version kCosineAttention = {1, 4, 3};
constexpr Version kSelfCondIsRead = {1, 6, 2};
constexpr Version kDdimFromData = {1, 10, 3};
constexpr Version kDropsTextEmbed = {1, 10, 4};
constexpr Version kDdimNoiseFromClippedX0 = {1, 10, 5};
constexpr Version kSelfCondBeforeQuery = {1, 12, 1};
constexpr Version kDdimClippedNoise = {1, 12, 3};

void AdaptAttention(const Version& version, Net& net) {
  if (version >= kCosineAttention) return;
  if (!net.has_cosine_sim()) net.set_cosine_sim(false);
  // It divided the products by this factor for safety, added the bias, and multiplied both back.
  if (!net.has_position_bias_scale() && version >= kBiasTimes1024)
    net.set_position_bias_scale(version < kOnlyLastNormStable ? 1024 : 128);
  if (!net.has_stable_norms() && version < kOnlyLastNormStable)
    net.set_stable_norms(version < kStableNorms ? Net::none : Net::all);
}

void AdaptDropping(const Version& version, PriorConfig& prior, std::vector<std::string>& notes) {
  Net& net = *prior.mutable_net();
  if (version < kLearnedPadding) {
    if (!net.has_mask_text()) net.set_mask_text(true);
    prior.clear_image_cond_drop_prob();
  } else if (version < kLearnedNulls) {
    if (prior.text_cond_drop_prob() > 0 || prior.image_cond_drop_prob() > 0) {
      notes.emplace_back(
          "cond_drop_prob had no effect in DALLE2-pytorch from 0.23.0 to 1.8.4, so it is 0 here, and this prior cannot "
          "be guided.");
    }
    prior.clear_text_cond_drop_prob();
    prior.clear_image_cond_drop_prob();
  } else if (!net.has_drop_text_embed() && prior.text_cond_drop_prob() > 0 && version < kDropsTextEmbed) {
    net.set_drop_text_embed(false);
  }
}

void AdaptSampler(const Version& version, PriorConfig& prior) {
  if (version >= kDdimClippedNoise) return;
  PriorSamplerConfig& sampler = *prior.mutable_sampler();
  if (!sampler.has_ddim_ends_at_zero() && version < kDdimFromData) sampler.set_ddim_ends_at_zero(true);
  const bool predicts_noise =
      prior.diffusion().has_prediction() && prior.diffusion().prediction() == DiffusionConfig::noise;
  if (!sampler.has_ddim_unclipped_noise() && (predicts_noise || version < kDdimNoiseFromClippedX0))
    sampler.set_ddim_unclipped_noise(true);
}

}  // namespace

Versions PriorVersions() {
  return {"DALLE2-pytorch",
          {kOldestDalle2Pytorch, kGainNorms, kBiasTimes1024, kStableNorms, kLearnedPadding, kNormIn,
           kOnlyLastNormStable, kCosineAttention, kSelfCond, kSelfCondIsRead, kLearnedNulls, kDdimFromData,
           kDropsTextEmbed, kDdimNoiseFromClippedX0, kPredictV, kSelfCondBeforeQuery, kDdimClippedNoise},
          kNewestDalle2Pytorch,
          kLaionDalle2Pytorch};
}

void AdaptPrior(const Version& version, Config& config, std::vector<std::string>& notes) {
  ClearIfNewer(version, kLearnedPadding, "prior.net.max_text_len", config, notes);
  ClearIfNewer(version, kNormIn, "prior.net.norm_in", config, notes);
  ClearIfNewer(version, kSelfCond, "prior.net.self_cond", config, notes);
  if (version >= kLearnedPadding) ClearIfNewer(version, kLearnedNulls, "prior.sampler.cond_scale", config, notes);
  if (config.prior().diffusion().prediction() == DiffusionConfig::v) {
    ClearIfNewer(version, kPredictV, "prior.diffusion.prediction", config, notes);
    if (version == kPredictV) notes.emplace_back(kWrongV);
  }
  PriorConfig& prior = *config.mutable_prior();
  Net& net = *prior.mutable_net();
  AdaptAttention(version, net);
  if (net.self_cond() && !net.has_self_cond_token() && version < kSelfCondBeforeQuery)
    net.set_self_cond_token(version < kSelfCondIsRead ? Net::zeros_as_query : Net::as_query);
  AdaptDropping(version, prior, notes);
  AdaptSampler(version, prior);
}

std::string RotaryName(int layer) { return absl::StrCat("causal_transformer.layers.", layer, ".0.rotary_emb.freqs"); }

PythonNames PriorNames(const Version& version, const ModelLayout& layout) {
  const Net& net = layout.config.prior().net();
  PythonNames names = {.prefix = "net.",
                       .ema_prefix = "ema_model.net.",
                       .schedule = "noise_scheduler.",
                       .optimizer = "optimizer",
                       .steps = "step"};
  Shapes always = {{"learned_query", {net.dim()}}};
  if (net.rotary_emb()) always[RotaryName(0)] = {std::min(net.dim_head(), 32) / 2};
  if (version >= kLearnedPadding) always["null_text_encodings"] = {1, net.max_text_len(), net.dim()};
  if (version >= kLearnedNulls) always["null_text_embeds"] = {1, net.num_text_embeds(), net.dim()};
  for (const auto& [name, shape] : always) {
    if (!layout.shapes.contains(name)) names.unused[name] = shape;
  }
  if (version >= kLearnedPadding && version < kLearnedNulls) {
    names.key = [](const std::string& name) { return name == "null_text_encodings" ? "null_text_embed" : name; };
    names.absent = {"null_text_embeds", "null_image_embed"};
  }
  NameOldNorms(version, layout.shapes, names);
  return names;
}

}  // namespace dalle2
