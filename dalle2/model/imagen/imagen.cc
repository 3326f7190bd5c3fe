#include "dalle2/model/imagen/imagen.h"

#include <numbers>

#include "dalle2/base/status.h"
#include "dalle2/data/batch.h"
#include "dalle2/diffusion/continuous.h"
#include "dalle2/diffusion/loss.h"
#include "dalle2/model/imagen/unet.h"
#include "dalle2/model/unet/lowres.h"
#include "dalle2/model/unet/options.h"

namespace dalle2 {

absl::StatusOr<std::unique_ptr<Imagen>> Imagen::Create(ImagenConfig config, int64_t image_size) {
  RETURN_IF_ERROR(Under("imagen.unet.", ResolveImagenUnet(*config.mutable_unet())));
  RETURN_IF_ERROR(Under("imagen.diffusion.", CheckSchedule(config.diffusion())));
  RETURN_IF_ERROR(CheckSizes("imagen", config, image_size));
  if (config.sampler().cond_scale() != 1 && !CanBeGuided(config)) {
    return BadInput("imagen.sampler.cond_scale is ", config.sampler().cond_scale(),
                    ", but guidance needs a stage that is trained both with and without text. Set it to 1, or train "
                    "with imagen.cond_drop_prob above 0.");
  }
  if (config.sampler().ddim_eta() != 0 && config.sampler().solver() != ImagenSamplerConfig::ddim)
    return BadInput("imagen.sampler.ddim_eta is for DDIM. Set imagen.sampler.solver=ddim, or leave it out.");
  if (config.elucidated().sigma_min() >= config.elucidated().sigma_max())
    return BadInput("imagen.elucidated.sigma_min must be below its sigma_max.");
  if (config.upsampler().sample_noise_level() > config.upsampler().max_noise_level())
    return BadInput("imagen.upsampler.sample_noise_level must be at most its max_noise_level.");
  return std::unique_ptr<Imagen>(new Imagen(std::move(config), image_size));
}

TensorMap Imagen::Text(const TensorMap& batch, const at::Tensor& keep) const {
  if (!config_.unet().cond_on_text()) return {};
  return {{"text_encodings", batch.at(keys::kTextEncodings)}, {"keep_text", keep}};
}

// The small image at the large one's size, in [-1, 1].
at::Tensor Imagen::Enlarged(const TensorMap& batch, at::IntArrayRef size) const {
  const at::Tensor small = batch.contains(keys::kLowresImage)
                               ? batch.at(keys::kLowresImage)
                               : ShrinkPictures(batch.at(keys::kImage), config_.upsampler().from_size(), image_size_,
                                                config_.upsampler().nearest());
  return at::upsample_nearest2d(small, size) * 2 - 1;
}

TensorMap Imagen::Lowres(const at::Tensor& large, const at::Tensor& time, const at::Tensor& noise) const {
  ContinuousConfig process;
  process.set_noise_schedule(config_.upsampler().noise_schedule());
  const NoiseLevel level = LevelAtTime(process, time);
  return {{"lowres", level.AddNoise(large, noise)}, {"lowres_noise_level", level.condition}};
}

Objective::Example Imagen::Prepare(const TensorMap& batch, const Rng& rng, int64_t step, const InferFn& infer) const {
  const at::IntArrayRef whole = batch.at(keys::kImage).sizes().slice(1);
  std::vector<int64_t> shape = whole.vec();
  if (config_.upsampler().has_crop_size()) shape[1] = shape[2] = config_.upsampler().crop_size();
  return PrepareWith(batch,
                     {.level = config_.has_elucidated() ? rng.Fork("sigma").Normal()
                                                        : SampleTimes(config_.diffusion(), rng.Fork("time")),
                      .noise = rng.Fork("noise").Normal(shape),
                      .keep_text = rng.Fork("keep_text").Bernoulli(1 - config_.cond_drop_prob()),
                      .self_condition = rng.Fork("self_condition").Fork(step).SharedCoin(0.5),
                      .lowres_time = rng.Fork("lowres_time").Uniform() * config_.upsampler().max_noise_level(),
                      .lowres_noise = config_.has_upsampler() ? rng.Fork("lowres_noise").Normal(shape) : at::Tensor(),
                      .crop_top = rng.Fork("crop_top").Integers(whole[1] - shape[1] + 1),
                      .crop_left = rng.Fork("crop_left").Integers(whole[2] - shape[2] + 1)},
                     infer);
}

Objective::Example Imagen::PrepareWith(const TensorMap& batch, const RandomInputs& random, const InferFn& infer) const {
  const auto cropped = [&](const at::Tensor& pictures) {
    return config_.upsampler().has_crop_size()
               ? CropSquares(pictures, random.crop_top, random.crop_left, config_.upsampler().crop_size())
               : pictures;
  };
  const ElucidatedConfig& edm = config_.elucidated();
  const NoiseLevel level = config_.has_elucidated()
                               ? LevelAtSigma(edm, (edm.p_mean() + edm.p_std() * random.level).exp())
                               : LevelAtTime(config_.diffusion(), random.level);
  const at::Tensor x0 = cropped(batch.at(keys::kImage)) * 2 - 1;
  const at::Tensor noisy = level.AddNoise(x0, random.noise);
  const at::Tensor weight =
      config_.has_elucidated() ? at::ones_like(random.level) : LossWeight(config_.diffusion(), level);
  Example example = {Text(batch, random.keep_text),
                     {{"target", level.Target(x0, random.noise)}, {"weight", weight}},
                     config_.has_elucidated() ? ((random.level / std::numbers::sqrt2).erf() + 1) / 2 : random.level};
  TensorMap& inputs = example.inputs;
  inputs.insert({{"noisy", level.NetworkInput(noisy)}, {"time", level.condition}});
  if (config_.has_upsampler()) {
    const at::Tensor large = Enlarged(batch, batch.at(keys::kImage).sizes().slice(2));
    inputs.merge(Lowres(cropped(large), random.lowres_time, random.lowres_noise));
  }
  if (config_.unet().self_cond()) {
    inputs["self_cond"] = at::zeros_like(noisy);
    // What the sampler will feed back: a bounded estimate of x_0.
    if (random.self_condition) inputs["self_cond"] = level.EstimateX0(noisy, infer(inputs).at("output")).clamp(-1, 1);
  }
  return example;
}

at::Tensor Imagen::Loss(const TensorMap& outputs, const TensorMap& targets) const {
  return MeanError(config_.diffusion().loss_type(), outputs.at("output").to(at::kFloat), targets.at("target")) *
         targets.at("weight");
}

Sampler Imagen::MakeSampler() const {
  return config_.has_elucidated() ? ImagenSampler(config_.sampler(), config_.elucidated())
                                  : ImagenSampler(config_.sampler(), config_.diffusion());
}

at::Tensor Imagen::Generate(const TensorMap& batch, const Rng& rng, const InferFn& infer,
                            const SampleOptions& options) const {
  const ImageSize size = options.size.value_or(ImageSize{image_size_, image_size_});
  const auto noise = [&](std::string_view purpose, int64_t index) {
    return rng.Fork(purpose).Fork(index).Normal({config_.unet().channels(), size.height, size.width});
  };
  return GenerateFrom(batch, batch.contains(keys::kInitNoise) ? batch.at(keys::kInitNoise) : noise("start", 0), noise,
                      infer, options);
}

at::Tensor Imagen::GenerateFrom(const TensorMap& batch, const at::Tensor& start, const NoiseSource& noise,
                                const InferFn& infer, const SampleOptions& options) const {
  const at::IntArrayRef size = start.sizes().slice(2);
  const at::Tensor keep = at::ones({start.size(0)}, start.options().dtype(at::kBool));
  TensorMap kept = Text(batch, keep);
  const TensorMap negative = NegativeOf(batch);
  TensorMap dropped = negative.empty() ? Text(batch, ~keep) : Text(negative, keep);
  if (config_.has_upsampler()) {
    const at::Tensor time = at::full({start.size(0)}, config_.upsampler().sample_noise_level(), start.options());
    for (const auto& [name, value] : Lowres(Enlarged(batch, size), time, noise("lowres", 0)))
      kept[name] = dropped[name] = value;
  }
  const ImagenSamplerConfig& sampler = config_.sampler();
  const Denoiser denoiser = GuidedDenoiser(infer, kept, dropped, sampler.cond_scale(), config_.unet().self_cond(),
                                           sampler.keep_parallel_frac());
  StartImage image;
  if (options.strength) image = {batch.at(keys::kStartImage) * 2 - 1, *options.strength};
  const InpaintCondition inpaint = InpaintCondition::Of(batch, size, options.inpaint_repeats);
  const at::Tensor drawn = SampleLoop(MakeSampler(), denoiser, start, noise, inpaint, image);
  return (drawn + 1) / 2;
}

}  // namespace dalle2
