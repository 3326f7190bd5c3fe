#include "dalle2/model/dit/dit.h"

#include "dalle2/base/status.h"
#include "dalle2/data/batch.h"
#include "dalle2/diffusion/loss.h"
#include "dalle2/model/dit/layers.h"
#include "dalle2/model/dit/sampler.h"
#include "dalle2/model/dit/transformer.h"
#include "dalle2/model/unet/options.h"
#include "dalle2/model/vae/posterior.h"

namespace dalle2 {
namespace {

bool IsFlow(const DitConfig& config) { return config.diffusion().prediction() == DiffusionConfig::flow; }

absl::Status CheckImageSize(const DitConfig& config, int64_t image_size) {
  const int64_t patch = config.transformer().patch_size();
  const int64_t stride = StrideOf(config);
  const int64_t multiple = stride * patch;
  if (image_size > 0 && image_size % multiple == 0) return absl::OkStatus();
  std::string cause = absl::StrCat("which patches of ", patch, " pixels do not fit");
  if (config.has_latent()) {
    cause = absl::StrCat("so a latent has ", static_cast<double>(image_size) / static_cast<double>(stride),
                         " places on each side (dit.latent.stride is ", stride, "), which patches of ", patch,
                         " do not fit");
  }
  return BadInput("data.image_size is ", image_size, ", ", cause, ". Set it to a multiple of ", multiple, ", such as ",
                  (image_size / multiple + 1) * multiple, ", or change dit.transformer.patch_size.");
}

absl::Status ResolveTransformer(DitConfig& config, int64_t image_size) {
  DitTransformerConfig& transformer = *config.mutable_transformer();
  transformer.set_in_channels(ChannelsOf(config));
  if (!config.has_latent() && transformer.in_channels() > 4)
    return BadInput("in_channels is ", transformer.in_channels(),
                    ", and an image has at most 4. For latents, add dit.latent={}.");
  if (const int multiple = transformer.use_additional_conditions() ? 12 : 4; WidthOf(transformer) % multiple != 0) {
    return BadInput("num_attention_heads times attention_head_dim is ", WidthOf(transformer),
                    ". Make it a multiple of ", multiple,
                    transformer.use_additional_conditions() ? ", which use_additional_conditions needs." : ".");
  }
  if (!transformer.has_sample_size()) transformer.set_sample_size(static_cast<int>(image_size / StrideOf(config)));
  if (transformer.sample_size() < transformer.patch_size()) return BadInput("sample_size must be at least patch_size.");
  if (!transformer.has_interpolation_scale())
    transformer.set_interpolation_scale(std::max(transformer.sample_size() / 64, 1));
  return absl::OkStatus();
}

absl::Status CheckSampler(const DitConfig& config) {
  const DitSamplerConfig& sampler = config.sampler();
  if (sampler.steps() >= config.diffusion().timesteps())
    return BadInput("steps is ", sampler.steps(), ". It must be below dit.diffusion.timesteps, ",
                    config.diffusion().timesteps(), ".");
  if (sampler.cond_scale() != 1 && !CanBeGuided(config)) {
    return BadInput("cond_scale is ", sampler.cond_scale(),
                    ", but guidance needs a model that is trained both with and without text. Set it to 1, or train "
                    "with dit.cond_drop_prob above 0.");
  }
  if (IsFlow(config) && sampler.timestep_spacing() != DitSamplerConfig::linspace)
    return BadInput("timestep_spacing is not for flow matching, whose steps follow flow_shift. Leave it out.");
  if (!IsFlow(config) && sampler.has_flow_shift()) return BadInput("flow_shift is for flow matching. Leave it out.");
  if (config.has_latent() && sampler.dynamic_thresholding())
    return BadInput("dynamic_thresholding is for pixels, and this model works on latents. Leave it out.");
  return absl::OkStatus();
}

}  // namespace

std::vector<int64_t> InputShape(const DitConfig& config, const ImageSize& size) {
  return {ChannelsOf(config), size.height / StrideOf(config), size.width / StrideOf(config)};
}

absl::StatusOr<std::unique_ptr<Dit>> Dit::Create(DitConfig config, int64_t image_size, at::Device device) {
  RETURN_IF_ERROR(CheckImageSize(config, image_size));
  RETURN_IF_ERROR(Under("dit.transformer.", ResolveTransformer(config, image_size)));
  RETURN_IF_ERROR(Under("dit.sampler.", CheckSampler(config)));
  DiffusionConfig& diffusion = *config.mutable_diffusion();
  if (!diffusion.has_learned_variance()) diffusion.set_learned_variance(false);
  if (!diffusion.has_beta_schedule() && !IsFlow(config)) diffusion.set_beta_schedule(DiffusionConfig::linear);
  if (diffusion.beta_schedule() == DiffusionConfig::jsd)
    return BadInput("dit.diffusion.beta_schedule is jsd, which ends with no signal. Choose another, or flow matching.");
  absl::StatusOr<DiffusionProcess> process = DiffusionProcess::Create(diffusion, device);
  RETURN_IF_ERROR(Under("dit.diffusion.", process.status()));
  return std::unique_ptr<Dit>(new Dit(std::move(config), image_size, *std::move(process)));
}

at::Tensor Dit::Text(const TensorMap& batch, const at::Tensor& keep) const {
  at::Tensor text = batch.at(keys::kTextEncodings).slice(1, 0, config_.transformer().max_text_len());
  if (!batch.contains(keys::kEmptyTextEncoding)) return text;
  const at::Tensor empty = at::constant_pad_nd(batch.at(keys::kEmptyTextEncoding), {0, 0, 0, text.size(1) - 1});
  // A sample whose first token is padding has no text.
  return at::where(PerSample(keep & text.select(1, 0).any(1), text), text, empty);
}

Objective::Example Dit::Prepare(const TensorMap& batch, const Rng& rng, int64_t /*step*/,
                                const InferFn& /*infer*/) const {
  CHECK(!CanBeGuided(config_) || batch.contains(keys::kEmptyTextEncoding));
  const at::Tensor x0 = config_.has_latent() ? SampleLatent(batch, rng) : batch.at(keys::kImage) * 2 - 1;
  const at::Tensor t = process_.SampleTimesteps(rng.Fork("time"));
  const at::Tensor noise = rng.Fork("noise").Normal(x0.sizes().slice(1));
  const NoiseLevel level = process_.Level(t, x0);
  const at::Tensor noisy = level.AddNoise(x0, noise);
  const int timesteps = config_.diffusion().timesteps();
  // As diffusers' schedulers tell it to the transformer.
  const at::Tensor time = IsFlow(config_) ? level.sigma.flatten() * timesteps : t;
  const at::Tensor text = Text(batch, rng.Fork("keep_text").Bernoulli(1 - config_.cond_drop_prob()));
  return {.inputs = {{"noisy", noisy}, {"time", time}, {"text_encodings", text}},
          .targets = {{"x0", x0}, {"t", t}, {"noise", noise}, {"noisy", noisy}},
          .noise_level = t.to(at::kFloat) / timesteps};
}

at::Tensor Dit::Loss(const TensorMap& outputs, const TensorMap& targets) const {
  return DiffusionLoss(process_, outputs.at("output"),
                       {targets.at("x0"), targets.at("t"), targets.at("noise"), targets.at("noisy")});
}

std::vector<int64_t> Dit::ShapeToGenerate(const TensorMap& batch, const SampleOptions& options) const {
  const auto own = batch.find(config_.has_latent() ? keys::kLatent : keys::kImage);
  if (!options.size && own != batch.end()) return own->second.sizes().slice(1).vec();
  return InputShape(config_, options.size.value_or(ImageSize{image_size_, image_size_}));
}

at::Tensor Dit::Generate(const TensorMap& batch, const Rng& rng, const InferFn& infer,
                         const SampleOptions& options) const {
  const std::vector<int64_t> shape = ShapeToGenerate(batch, options);
  const auto noise = [&](std::string_view purpose, int64_t index) {
    return rng.Fork(purpose).Fork(index).Normal(shape);
  };
  const at::Tensor start = batch.contains(keys::kInitNoise) ? batch.at(keys::kInitNoise) : noise("start", 0);

  const double cond_scale = config_.sampler().cond_scale();
  const at::Tensor keep = at::ones({start.size(0)}, start.options().dtype(at::kBool));
  const TensorMap negative = NegativeOf(batch);
  CHECK(cond_scale == 1 || batch.contains(keys::kEmptyTextEncoding));
  const at::Tensor unwanted = negative.empty() ? Text(batch, ~keep) : Text(negative, keep);
  const Denoiser denoiser = GuidedDenoiser(infer, {{"text_encodings", Text(batch, keep)}},
                                           {{"text_encodings", unwanted}}, cond_scale, /*self_cond=*/false);

  const bool on_pixels = !config_.has_latent();
  StartImage image;
  if (options.strength)
    image = {on_pixels ? batch.at(keys::kStartImage) * 2 - 1 : batch.at(keys::kStartLatent), *options.strength};
  const InpaintCondition inpaint = InpaintCondition::Of(batch, start.sizes().slice(2), options.inpaint_repeats);
  const at::Tensor x0 =
      SampleLoop(DitSampler(config_.sampler(), process_, on_pixels), denoiser, start, noise, inpaint, image);
  return on_pixels ? (x0 + 1) / 2 : x0;
}

}  // namespace dalle2
