#include "dalle2/model/unet/decoder.h"

#include "dalle2/base/status.h"
#include "dalle2/data/batch.h"
#include "dalle2/diffusion/loss.h"
#include "dalle2/model/unet/options.h"
#include "dalle2/model/vae/posterior.h"
#include "dalle2/nn/layers.h"

namespace dalle2 {
namespace {

absl::Status ResolveLatent(DecoderConfig& config) {
  const UpsamplerConfig& upsampler = config.upsampler();
  if (config.sampler().dynamic_thresholding() || upsampler.has_crop_size() || upsampler.cubic() ||
      !upsampler.downsample_first() || (upsampler.has_blur_prob() && upsampler.blur_prob() > 0)) {
    return BadInput(
        "decoder.latent does not go with dynamic_thresholding, or with an upsampler's blur, crops or cubic filter, "
        "which work on pixels. Leave them out.");
  }
  if (config.has_upsampler()) config.mutable_upsampler()->set_blur_prob(0);
  if (config.diffusion().has_learned_variance() && config.diffusion().learned_variance())
    return BadInput(
        "decoder.diffusion.learned_variance is trained on 8-bit pixels, and does not go with decoder.latent. Leave it "
        "out.");
  config.mutable_diffusion()->set_learned_variance(false);
  return absl::OkStatus();
}

absl::Status CheckSampler(const DecoderConfig& config) {
  const SamplerConfig& sampler = config.sampler();
  if (sampler.steps() > config.diffusion().timesteps()) {
    return BadInput("decoder.sampler.steps is ", sampler.steps(), ". It must be at most decoder.diffusion.timesteps, ",
                    config.diffusion().timesteps(), ".");
  }
  if (sampler.cond_scale() != 1 && !CanBeGuided(config)) {
    return BadInput("decoder.sampler.cond_scale is ", sampler.cond_scale(),
                    ", but guidance needs a decoder that is trained both with and without a condition. Set it to 1, or "
                    "train with decoder.image_cond_drop_prob above 0.");
  }
  return absl::OkStatus();
}

}  // namespace

bool CanBeGuided(const DecoderConfig& config) {
  return (config.unet().image_embed_dim() > 0 && config.image_cond_drop_prob() > 0) ||
         (config.unet().cond_on_text_encodings() && config.text_cond_drop_prob() > 0);
}

absl::StatusOr<std::unique_ptr<Decoder>> Decoder::Create(DecoderConfig config, int64_t image_size, at::Device device) {
  if (config.has_latent()) RETURN_IF_ERROR(ResolveLatent(config));
  const bool is_flow = config.diffusion().prediction() == DiffusionConfig::flow;
  if (is_flow && !config.diffusion().has_learned_variance()) config.mutable_diffusion()->set_learned_variance(false);
  if (is_flow && config.sampler().ddim_previous_alphas())
    return BadInput("decoder.sampler.ddim_previous_alphas is not for flow matching. Leave it out.");
  UnetConfig& unet = *config.mutable_unet();
  const int channels_out = unet.channels() * (config.diffusion().learned_variance() ? 2 : 1);
  if (unet.has_channels_out() && unet.channels_out() != channels_out) {
    return BadInput("decoder.unet.channels_out is ", unet.channels_out(), ", and this decoder needs ", channels_out,
                    ". Leave it out.");
  }
  unet.set_channels_out(channels_out);
  absl::StatusOr<UnetConfig> resolved = ResolveUnet(unet);
  if (!resolved.ok()) return Under("decoder.unet.", resolved.status());
  unet = *std::move(resolved);
  if ((unet.has_lowres_cond() && unet.lowres_cond() != config.has_upsampler()) ||
      (unet.lowres_noise_cond() && !config.has_upsampler())) {
    return BadInput(
        "decoder.unet.lowres_cond and lowres_noise_cond go with a decoder.upsampler section. Add that, or leave them "
        "out.");
  }
  if (config.has_upsampler()) unet.set_lowres_cond(true);
  const int64_t stride = config.has_latent() ? config.latent().stride() : 1;
  RETURN_IF_ERROR(CheckSizes("decoder", config, image_size, stride));
  image_size /= stride;
  RETURN_IF_ERROR(CheckSampler(config));
  absl::StatusOr<DiffusionProcess> process = DiffusionProcess::Create(config.diffusion(), device);
  if (!process.ok()) return Under("decoder.diffusion.", process.status());
  std::optional<LowresConditioner> lowres;
  if (config.has_upsampler()) {
    auto made = LowresConditioner::Create(config.upsampler(), unet.lowres_noise_cond(), image_size, device);
    if (!made.ok()) return Under("decoder.upsampler.", made.status());
    lowres = *std::move(made);
  }
  if (config.sampler().solver() == SamplerConfig::dpm_solver && config.sampler().ddim_eta() != 0)
    return BadInput("decoder.sampler.ddim_eta is for DDIM. Leave it out with dpm_solver.");
  return std::unique_ptr<Decoder>(new Decoder(std::move(config), image_size, *std::move(process), std::move(lowres)));
}

TensorMap Decoder::Conditions(const TensorMap& batch, const at::Tensor& keep_image, const at::Tensor& keep_text) const {
  TensorMap inputs;
  if (config_.unet().image_embed_dim() > 0) {
    const at::Tensor& embed = batch.at(keys::kImageEmbed);
    inputs["image_embed"] = config_.normalize_image_embeds() ? L2Normalize(embed) : embed;
    inputs["keep_image"] = keep_image;
  }
  if (config_.unet().cond_on_text_encodings()) {
    inputs["text_encodings"] = batch.at(keys::kTextEncodings);
    inputs["keep_text"] = keep_text;
  }
  return inputs;
}

Objective::Example Decoder::Prepare(const TensorMap& batch, const Rng& rng, int64_t step, const InferFn& infer) const {
  const at::IntArrayRef whole = batch.at(config_.has_latent() ? keys::kLatent : keys::kImage).sizes().slice(1);
  std::vector<int64_t> trained = whole.vec();
  if (config_.upsampler().has_crop_size()) trained[1] = trained[2] = config_.upsampler().crop_size();
  const RandomInputs random = {
      .time = process_.SampleTimesteps(rng.Fork("time")),
      .noise = rng.Fork("noise").Normal(trained),
      .keep_image = rng.Fork("keep_image").Bernoulli(1 - config_.image_cond_drop_prob()),
      .keep_text = rng.Fork("keep_text").Bernoulli(1 - config_.text_cond_drop_prob()),
      .self_condition = rng.Fork("self_condition").Fork(step).SharedCoin(0.5),
      .lowres = lowres_ ? lowres_->SampleInputs(rng.Fork("lowres"), whole) : LowresConditioner::RandomInputs(),
  };
  TensorMap drawn = batch;
  if (config_.has_latent()) drawn[keys::kLatent] = SampleLatent(batch, rng);
  return PrepareWith(drawn, random, infer);
}

Objective::Example Decoder::PrepareWith(const TensorMap& batch, const RandomInputs& random,
                                        const InferFn& infer) const {
  const at::Tensor& image = batch.at(keys::kImage);
  const bool latent = config_.has_latent();
  const at::Tensor x0 =
      latent ? batch.at(keys::kLatent) : (lowres_ ? lowres_->Crop(image, random.lowres) : image) * 2 - 1;
  TensorMap lowres;
  if (lowres_) {
    lowres = latent ? lowres_->Noised(batch.at(keys::kLowresLatent), random.lowres.noise_level, random.lowres.noise)
                    : lowres_->ForTraining(image, random.lowres);
  }
  const NoiseLevel level = process_.Level(random.time, x0);
  const at::Tensor noisy = level.AddNoise(x0, random.noise);
  const auto inputs = [&](const at::Tensor& keep_image, const at::Tensor& keep_text) {
    TensorMap values = Conditions(batch, keep_image, keep_text);
    values.insert(lowres.begin(), lowres.end());
    values["noisy"] = noisy;
    values["time"] = random.time;
    if (config_.unet().self_cond()) values["self_cond"] = at::zeros_like(noisy);
    return values;
  };
  Example example = {inputs(random.keep_image, random.keep_text),
                     {{"x0", x0}, {"time", random.time}, {"noise", random.noise}, {"noisy", noisy}},
                     (random.time + 0.5) / config_.diffusion().timesteps()};
  if (config_.unet().self_cond() && random.self_condition) {
    // What the sampler will feed back: the clipped estimate of x_0, made with all conditions.
    const at::Tensor all = at::ones_like(random.keep_image);
    const at::Tensor output = infer(inputs(all, all)).at("output");
    const at::Tensor estimate = level.EstimateX0(noisy, output);
    example.inputs["self_cond"] = latent ? estimate : estimate.clamp(-1, 1);
  }
  return example;
}

at::Tensor Decoder::Loss(const TensorMap& outputs, const TensorMap& targets) const {
  return DiffusionLoss(process_, outputs.at("output"),
                       {targets.at("x0"), targets.at("time"), targets.at("noise"), targets.at("noisy")});
}

std::vector<int64_t> Decoder::shape(const SampleOptions& options) const {
  if (!options.size) return {config_.unet().channels(), image_size_, image_size_};
  const int64_t stride = config_.has_latent() ? config_.latent().stride() : 1;
  return {config_.unet().channels(), options.size->height / stride, options.size->width / stride};
}

// The conditions of guidance's second pass: those that the negative prompt has, and the rest dropped.
TensorMap Decoder::GuidedAwayFrom(const TensorMap& batch, const at::Tensor& keep) const {
  TensorMap negative = NegativeOf(batch);
  const at::Tensor keep_image = negative.contains(keys::kImageEmbed) ? keep : ~keep;
  const at::Tensor keep_text = negative.contains(keys::kTextEncodings) ? keep : ~keep;
  negative.insert(batch.begin(), batch.end());
  return Conditions(negative, keep_image, keep_text);
}

at::Tensor Decoder::Generate(const TensorMap& batch, const Rng& rng, const InferFn& infer,
                             const SampleOptions& options) const {
  const auto noise = [&](std::string_view purpose, int64_t index) {
    return rng.Fork(purpose).Fork(index).Normal(shape(options));
  };
  const at::Tensor start =
      batch.contains(keys::kInitNoise) ? batch.at(keys::kInitNoise) : rng.Fork("start").Normal(shape(options));
  const at::Tensor drawn = GenerateFrom(batch, start, noise, infer, options);
  return config_.has_latent() ? drawn : drawn.clamp(0, 1);
}

at::Tensor Decoder::GenerateFrom(const TensorMap& batch, const at::Tensor& start, const NoiseSource& noise,
                                 const InferFn& infer, const SampleOptions& options) const {
  const at::IntArrayRef size = start.sizes().slice(2);
  const at::Tensor keep = at::ones({start.size(0)}, start.options().dtype(at::kBool));
  TensorMap kept = Conditions(batch, keep, keep);
  TensorMap dropped = GuidedAwayFrom(batch, keep);
  if (lowres_) {
    const auto lowres_noise = [&] { return noise("lowres", 0); };
    const TensorMap lowres =
        config_.has_latent()
            ? lowres_->NoisedForSampling(batch.at(keys::kLowresLatent), lowres_noise)
            : lowres_->ForSampling(batch.contains(keys::kLowresImage) ? batch.at(keys::kLowresImage)
                                                                      : lowres_->Shrink(batch.at(keys::kImage)),
                                   size, lowres_noise);
    for (const auto& [name, value] : lowres) kept[name] = dropped[name] = value;
  }
  const Denoiser denoiser =
      GuidedDenoiser(infer, kept, dropped, config_.sampler().cond_scale(), config_.unet().self_cond());
  Sampler sampler = DecoderSampler(config_.sampler(), process_);
  if (config_.has_latent()) sampler.bound = std::identity();
  StartImage image;
  if (options.strength)
    image = {config_.has_latent() ? batch.at(keys::kStartLatent) : batch.at(keys::kStartImage) * 2 - 1,
             *options.strength};
  const InpaintCondition inpaint = InpaintCondition::Of(batch, size, options.inpaint_repeats);
  const at::Tensor drawn = SampleLoop(sampler, denoiser, start, noise, inpaint, image);
  return config_.has_latent() ? drawn : (drawn + 1) / 2;
}

}  // namespace dalle2
