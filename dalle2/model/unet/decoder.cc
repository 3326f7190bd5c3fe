#include "dalle2/model/unet/decoder.h"

#include "dalle2/base/status.h"
#include "dalle2/diffusion/loss.h"
#include "dalle2/model/unet/options.h"
#include "dalle2/nn/layers.h"

namespace dalle2 {
namespace {

absl::Status Under(std::string_view section, const absl::Status& status) { return BadInput(section, status.message()); }

absl::Status CheckSampler(const DecoderConfig& config) {
  const SamplerConfig& sampler = config.sampler();
  if (sampler.steps() > config.diffusion().timesteps()) {
    return BadInput("decoder.sampler.steps is ", sampler.steps(), ". It must be at most decoder.diffusion.timesteps, ",
                    config.diffusion().timesteps(), ".");
  }
  const bool drops = (config.unet().image_embed_dim() > 0 && config.image_cond_drop_prob() > 0) ||
                     (config.unet().cond_on_text_encodings() && config.text_cond_drop_prob() > 0);
  if (sampler.cond_scale() != 1 && !drops) {
    return BadInput("decoder.sampler.cond_scale is ", sampler.cond_scale(),
                    ", but guidance needs a decoder that is trained both with and without a condition. Set it to 1, or "
                    "train with decoder.image_cond_drop_prob above 0.");
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<std::unique_ptr<Decoder>> Decoder::Create(DecoderConfig config, int64_t image_size, at::Device device) {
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
  if (unet.lowres_cond() || unet.lowres_noise_cond()) {
    return BadInput("decoder.unet.", unet.lowres_cond() ? "lowres_cond" : "lowres_noise_cond",
                    " is true, but upsamplers cannot be trained yet. Set it to false.");
  }
  if (image_size < 1) return BadInput("data.image_size is not set. Give the pictures' side in pixels.");
  if (image_size % SizeMultiple(unet) != 0) {
    return BadInput("data.image_size is ", image_size, ", and this U-Net needs a multiple of ", SizeMultiple(unet),
                    ". Change it, or shorten decoder.unet.dim_mults.");
  }
  RETURN_IF_ERROR(CheckSampler(config));
  absl::StatusOr<DiffusionProcess> process = DiffusionProcess::Create(config.diffusion(), device);
  if (!process.ok()) return Under("decoder.diffusion.", process.status());
  return std::unique_ptr<Decoder>(new Decoder(std::move(config), image_size, *std::move(process)));
}

TensorMap Decoder::Conditions(const TensorMap& batch, const at::Tensor& keep_image, const at::Tensor& keep_text) const {
  TensorMap inputs;
  if (config_.unet().image_embed_dim() > 0) {
    const at::Tensor& embed = batch.at("image_embed");
    inputs["image_embed"] = config_.normalize_image_embeds() ? L2Normalize(embed) : embed;
    inputs["keep_image"] = keep_image;
  }
  if (config_.unet().cond_on_text_encodings()) {
    inputs["text_encodings"] = batch.at("text_encodings");
    inputs["keep_text"] = keep_text;
  }
  return inputs;
}

Objective::Example Decoder::Prepare(const TensorMap& batch, const Rng& rng, int64_t step, const InferFn& infer) const {
  const Draws draws = {
      .time = rng.Fork("time").Integers(config_.diffusion().timesteps()),
      .noise = rng.Fork("noise").Normal(shape()),
      .keep_image = rng.Fork("keep_image").Bernoulli(1 - config_.image_cond_drop_prob()),
      .keep_text = rng.Fork("keep_text").Bernoulli(1 - config_.text_cond_drop_prob()),
      .self_condition = rng.Fork("self_condition").Fork(step).SharedCoin(0.5),
  };
  return PrepareWith(batch, draws, infer);
}

Objective::Example Decoder::PrepareWith(const TensorMap& batch, const Draws& draws, const InferFn& infer) const {
  const at::Tensor x0 = batch.at("image") * 2 - 1;
  const at::Tensor noisy = process_.AddNoise(x0, draws.time, draws.noise);
  const auto inputs = [&](const at::Tensor& keep_image, const at::Tensor& keep_text) {
    TensorMap values = Conditions(batch, keep_image, keep_text);
    values["noisy"] = noisy;
    values["time"] = draws.time;
    if (config_.unet().self_cond()) values["self_cond"] = at::zeros_like(noisy);
    return values;
  };
  Example example = {inputs(draws.keep_image, draws.keep_text),
                     {{"x0", x0}, {"time", draws.time}, {"noise", draws.noise}, {"noisy", noisy}}};
  if (config_.unet().self_cond() && draws.self_condition) {
    // What the sampler will feed back: the clipped estimate of x_0, made with all conditions.
    const at::Tensor all = at::ones_like(draws.keep_image);
    const at::Tensor output = infer(inputs(all, all)).at("output");
    example.inputs["self_cond"] = process_.EstimateStart(output, noisy, draws.time).clamp(-1, 1);
  }
  return example;
}

at::Tensor Decoder::Loss(const TensorMap& outputs, const TensorMap& targets) const {
  return DiffusionLoss(process_, outputs.at("output"),
                       {targets.at("x0"), targets.at("time"), targets.at("noise"), targets.at("noisy")});
}

at::Tensor Decoder::Draw(const TensorMap& batch, const Rng& rng, const InferFn& infer, const at::Tensor& start) const {
  const auto noise = [&](int64_t t) { return rng.Fork("step").Fork(t).Normal(shape()); };
  return DrawWith(batch, start.defined() ? start : rng.Fork("start").Normal(shape()), noise, infer).clamp(0, 1);
}

at::Tensor Decoder::DrawWith(const TensorMap& batch, const at::Tensor& start, const NoiseSource& noise,
                             const InferFn& infer) const {
  const double scale = config_.sampler().cond_scale();
  const at::Tensor keep = at::ones({start.size(0)}, start.options().dtype(at::kBool));
  TensorMap conditions = Conditions(batch, keep, keep);
  // Classifier-free guidance (Ho and Salimans, 2022). The unconditioned pass is the second half of one batch.
  if (scale != 1) {
    for (const auto& [name, dropped] : Conditions(batch, ~keep, ~keep)) {
      conditions[name] = at::cat({conditions[name], dropped});
    }
  }
  const auto both = [scale](const at::Tensor& x) { return scale == 1 ? x : at::cat({x, x}); };
  const auto denoiser = [&](const at::Tensor& noisy, const at::Tensor& t, const at::Tensor& last_start) {
    TensorMap inputs = conditions;
    inputs["noisy"] = both(noisy);
    inputs["time"] = both(t);
    if (config_.unet().self_cond()) inputs["self_cond"] = both(last_start);
    at::Tensor output = infer(inputs).at("output").to(at::kFloat);
    if (scale == 1) return output;
    const Tensors halves = output.chunk(2);
    return halves[1] + (halves[0] - halves[1]) * scale;
  };
  return (Denoise(process_, config_.sampler(), denoiser, start, noise) + 1) / 2;
}

}  // namespace dalle2
