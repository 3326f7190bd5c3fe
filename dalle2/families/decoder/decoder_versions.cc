#include "dalle2/families/decoder/decoder_versions.h"

#include <cmath>

#include "absl/strings/str_replace.h"
#include "dalle2/compat/dalle2_pytorch.h"
#include "dalle2/compat/unet_weights.h"

namespace dalle2 {
namespace {

// The version that brought each change.
constexpr Version kGainNorms = {0, 16, 0};
constexpr Version kStableNorms = {0, 16, 2};
constexpr Version kStepsOfEachUnet = {0, 16, 3};
constexpr Version kClippedResize = {0, 16, 16};
constexpr Version kPlainNormsAgain = {0, 23, 3};
constexpr Version kNearestResize = {0, 23, 10};
constexpr Version kLowresToLastLayer = {0, 24, 0};
constexpr Version kPercentile95 = {0, 26, 1};
constexpr Version kLinearLastSchedule = {1, 0, 3};
constexpr Version kValuesOverPixels = {1, 2, 0};
constexpr Version kUnitValues = {1, 4, 0};
constexpr Version kScaledTwice = {1, 4, 3};
constexpr Version kPixelUnshuffle = {1, 10, 0};
constexpr Version kDdimOwnAlphas = {1, 10, 2};
constexpr Version kDdimEtaZero = {1, 12, 0};
constexpr Version kDdimClippedNoise = {1, 12, 3};
constexpr Version kUnwrappedCrossAttention = {1, 14, 0};

// Options of the model that came later than the oldest version.
constexpr std::array<std::pair<std::string_view, Version>, 7> kLaterOptions = {{
    {"decoder.unet.init_cross_embed", {0, 24, 3}},
    {"decoder.unet.lowres_noise_cond", {0, 25, 0}},
    {"decoder.unet.combine_upsample_fmaps", {1, 1, 0}},
    {"decoder.unet.cosine_sim_cross_attn", kUnitValues},
    {"decoder.unet.cosine_sim_self_attn", kScaledTwice},
    {"decoder.unet.self_cond", {1, 6, 0}},
    {"decoder.unet.resnet_weight_standardization", {1, 7, 0}},
}};

bool HasLinearAttention(const UnetConfig& unet) {
  const bool is_full_everywhere = !unet.self_attn().empty() && std::ranges::all_of(unet.self_attn(), std::identity());
  return unet.sparse_attn() && !is_full_everywhere;
}

// An option is set only where it makes a difference, so that versions which compute the same give equal configs.
void AdaptUnet(const Version& version, UnetConfig& unet) {
  if (!unet.has_stable_norms() && version >= kStableNorms && version < kPlainNormsAgain) unet.set_stable_norms(true);
  if (!unet.has_self_attn_scale() && version < kScaledTwice)
    unet.set_self_attn_scale(1 / std::sqrt(unet.attn_dim_head()));
  if (!unet.has_linear_attn_values() && HasLinearAttention(unet) && version < kUnitValues)
    unet.set_linear_attn_values(version < kValuesOverPixels ? UnetConfig::unscaled : UnetConfig::over_pixels);

  const bool changes_size = unet.dim_mults_size() != 1 || unet.memory_efficient();
  if (!changes_size) return;
  if (!unet.has_strided_downsample() && !unet.cross_embed_downsample() && version < kPixelUnshuffle)
    unet.set_strided_downsample(true);
  if (version >= kPixelShuffle) return;
  unet.set_pixel_shuffle_upsample(false);
  if (!unet.has_transposed_upsample()) unet.set_transposed_upsample(true);
}

void AdaptUpsampler(const Version& version, DecoderConfig& decoder) {
  UpsamplerConfig& upsampler = *decoder.mutable_upsampler();
  if (!decoder.unet().has_lowres_to_last_layer() && version < kLowresToLastLayer)
    decoder.mutable_unet()->set_lowres_to_last_layer(false);
  if (!upsampler.has_cubic() && version < kNearestResize) upsampler.set_cubic(true);
  if (!upsampler.has_clip_cubic() && version < kClippedResize) upsampler.set_clip_cubic(false);
  if (!upsampler.has_blur_prob() && version < kBlurProb) upsampler.set_blur_prob(1);
}

void AdaptSampler(const Version& version, DecoderConfig& decoder) {
  if (version >= kDdimClippedNoise) return;
  SamplerConfig& sampler = *decoder.mutable_sampler();
  if (!sampler.has_dynamic_thresholding_percentile() && version < kPercentile95)
    sampler.set_dynamic_thresholding_percentile(0.9);
  if (!sampler.has_ddim_eta() && sampler.solver() == SamplerConfig::ddim && version < kDdimEtaZero)
    sampler.set_ddim_eta(1);
  if (!sampler.has_ddim_previous_alphas() && version < kDdimOwnAlphas) sampler.set_ddim_previous_alphas(true);
  // With the other predictions, the noise has come from the clipped estimate since there is a v.
  const bool predicts_noise = decoder.diffusion().prediction() == DiffusionConfig::noise;
  if (!sampler.has_ddim_unclipped_noise() && (predicts_noise || version < kPredictV))
    sampler.set_ddim_unclipped_noise(true);
}

// Python's U-Net always has these, and ours only if it uses them.
Shapes AlwaysInPython(const UnetConfig& unet) {
  return {{"null_image_embed", {1, unet.num_image_tokens(), unet.cond_dim()}},
          {"null_image_hiddens", {1, 4 * unet.dim()}},
          {"null_text_embed", {1, unet.max_text_len(), unet.cond_dim()}},
          {"norm_cond.weight", {unet.cond_dim()}},
          {"norm_cond.bias", {unet.cond_dim()}}};
}

}  // namespace

Versions DecoderVersions() {
  std::set<Version> starts = {kOldestDalle2Pytorch,
                              kGainNorms,
                              kStableNorms,
                              kClippedResize,
                              kPixelShuffle,
                              kPlainNormsAgain,
                              kBlurProb,
                              kNearestResize,
                              kLowresToLastLayer,
                              kPercentile95,
                              kLinearLastSchedule,
                              kValuesOverPixels,
                              kPixelUnshuffle,
                              kDdimOwnAlphas,
                              kPredictV,
                              kDdimEtaZero,
                              kDdimClippedNoise,
                              kUnwrappedCrossAttention};
  for (const auto& [key, since] : kLaterOptions) starts.insert(since);
  return {"DALLE2-pytorch", {starts.begin(), starts.end()}, kNewestDalle2Pytorch, kLaionDalle2Pytorch};
}

void AddDecoderDefaults(const Version& version, Json& json) {
  const auto decoder = json.find("decoder");
  if (version < kLinearLastSchedule && decoder != json.end() && decoder->is_object() &&
      !decoder->contains("beta_schedule"))
    (*decoder)["beta_schedule"] = "cosine";
}

void AdaptDecoder(const Version& version, Config& config, std::vector<std::string>& notes) {
  for (const auto& [key, since] : kLaterOptions) ClearIfNewer(version, since, key, config, notes);
  if (config.decoder().diffusion().prediction() == DiffusionConfig::v) {
    ClearIfNewer(version, kPredictV, "decoder.diffusion.prediction", config, notes);
    if (version == kPredictV) notes.emplace_back(kWrongV);
  }
  DecoderConfig& decoder = *config.mutable_decoder();
  AdaptUnet(version, *decoder.mutable_unet());
  if (decoder.has_upsampler()) AdaptUpsampler(version, decoder);
  AdaptSampler(version, decoder);
}

PythonNames DecoderNames(const Version& version, const ModelLayout& layout, int64_t place) {
  PythonNames names = UnetNames(place, AlwaysInPython(layout.config.decoder().unet()));
  if (version < kStepsOfEachUnet) names.steps.clear();
  if (version < kUnwrappedCrossAttention) {
    names.key = [](const std::string& name) {
      return absl::StrReplaceAll(name, {{".cross_attn.", ".cross_attn.fn."}});
    };
  }
  NameOldNorms(version, layout.shapes, names);
  return names;
}

}  // namespace dalle2
