#include "dalle2/model/unet/lowres.h"

#include "dalle2/base/status.h"
#include "dalle2/model/unet/resize.h"

namespace dalle2 {
namespace {

constexpr int kNoiseLevels = 1000;

template <typename List>
absl::Status ResolveRange(std::string_view name, List& range, typename List::value_type usual) {
  if (range.empty()) range.Add(usual);
  if (range.size() == 1) range.Add(range[0]);
  return range.size() == 2 && range[0] <= range[1]
             ? absl::OkStatus()
             : BadInput(name, " must be one value, or the smallest and the largest.");
}

std::array<int64_t, 2> ShrunkSize(const at::Tensor& image, int64_t from_size, int64_t size) {
  return {image.size(2) * from_size / size, image.size(3) * from_size / size};
}

}  // namespace

absl::StatusOr<LowresConditioner> LowresConditioner::Create(UpsamplerConfig config, bool noised, int64_t size,
                                                            at::Device device) {
  RETURN_IF_ERROR(ResolveRange("blur_sigma", *config.mutable_blur_sigma(), 0.6));
  RETURN_IF_ERROR(ResolveRange("blur_kernel_size", *config.mutable_blur_kernel_size(), 3));
  const int64_t blurred = config.downsample_first() ? config.from_size() : size;
  for (const int kernel : config.blur_kernel_size()) {
    if (kernel % 2 == 0 || (config.blur_prob() > 0 && kernel / 2 >= blurred))
      return BadInput("blur_kernel_size has ", kernel, ". It must be odd, and below ", 2 * blurred, ".");
  }
  DiffusionConfig noise;
  noise.set_timesteps(kNoiseLevels);
  noise.set_beta_schedule(DiffusionConfig::linear);
  ASSIGN_OR_RETURN(DiffusionProcess process, DiffusionProcess::Create(noise, device));
  return LowresConditioner(std::move(config), noised, size, std::move(process));
}

LowresConditioner::RandomInputs LowresConditioner::SampleInputs(const Rng& rng, at::IntArrayRef shape) const {
  const int64_t least = config_.blur_kernel_size(0) / 2;
  const at::Tensor radius = rng.Fork("blur_radius").Integers(config_.blur_kernel_size(1) / 2 - least + 1) + least;
  return {.blur_sigma = rng.Fork("blur_sigma").Uniform() * (config_.blur_sigma(1) - config_.blur_sigma(0)) +
                        config_.blur_sigma(0),
          .blur_radius = radius * rng.Fork("blur").Bernoulli(config_.blur_prob()),
          .noise_level = rng.Fork("noise_level").Integers(kNoiseLevels),
          .noise = noised_ ? rng.Fork("noise").Normal(shape) : at::Tensor(),
          .crop_top = rng.Fork("crop_top").Integers(shape[1] - config_.crop_size() + 1),
          .crop_left = rng.Fork("crop_left").Integers(shape[2] - config_.crop_size() + 1)};
}

at::Tensor ShrinkPictures(const at::Tensor& image, int64_t from_size, int64_t size, bool nearest) {
  const std::array small = ShrunkSize(image, from_size, size);
  return nearest ? at::upsample_nearest2d(image, small) : at::_upsample_bilinear2d_aa(image, small, false);
}

at::Tensor CropSquares(const at::Tensor& pictures, const at::Tensor& top, const at::Tensor& left, int64_t side) {
  const at::Tensor steps = at::arange(side, top.options());
  const at::Tensor rows = (top.unsqueeze(1) + steps).view({-1, 1, side, 1});
  const at::Tensor columns = (left.unsqueeze(1) + steps).view({-1, 1, 1, side});
  return pictures.gather(2, rows.expand({-1, pictures.size(1), side, pictures.size(3)}))
      .gather(3, columns.expand({-1, pictures.size(1), side, side}));
}

// Each sample has a kernel of its own, so this adds up shifted images instead of convolving.
at::Tensor LowresConditioner::Blur(const at::Tensor& pictures, const RandomInputs& random) const {
  const int64_t most = config_.blur_kernel_size(1) / 2;
  const at::Tensor offset = at::arange(-most, most + 1, pictures.options());
  at::Tensor taps = (-0.5 * (offset / random.blur_sigma.unsqueeze(1)).square()).exp() *
                    (offset.abs() <= random.blur_radius.unsqueeze(1));
  taps = taps / taps.sum(1, /*keepdim=*/true);
  at::Tensor x = at::reflection_pad2d(pictures, {most, most, most, most});
  for (const int64_t dim : {2, 3}) {
    at::Tensor sum = at::zeros_like(x.narrow(dim, 0, pictures.size(dim)));
    for (int64_t i = 0; i <= 2 * most; ++i)
      sum += x.narrow(dim, i, pictures.size(dim)) * PerSample(taps.select(1, i), x);
    x = sum;
  }
  return x;
}

at::Tensor LowresConditioner::Cubic(const at::Tensor& image, at::IntArrayRef size) const {
  const at::Tensor resized = ResizeCubic(image, size).contiguous();
  return config_.clip_cubic() ? resized.clamp(0, 1) : resized;
}

at::Tensor LowresConditioner::Shrink(const at::Tensor& image) const {
  if (config_.cubic()) return Cubic(image, ShrunkSize(image, config_.from_size(), size_));
  return ShrinkPictures(image, config_.from_size(), size_, config_.nearest());
}

at::Tensor LowresConditioner::Enlarged(const at::Tensor& small, at::IntArrayRef size) const {
  const at::Tensor large = config_.cubic() ? Cubic(small, size) : at::upsample_nearest2d(small.clamp(0, 1), size);
  return large * 2 - 1;
}

TensorMap LowresConditioner::Noised(const at::Tensor& large, const at::Tensor& level, const at::Tensor& noise) const {
  if (!noised_) return {{"lowres", large}};
  return {{"lowres", process_.Level(level, large).AddNoise(large, noise)}, {"lowres_noise_level", level}};
}

TensorMap LowresConditioner::ForTraining(const at::Tensor& image, const RandomInputs& random) const {
  const at::Tensor small = config_.downsample_first() ? Shrink(image) : image;
  TensorMap inputs = Noised(Enlarged(config_.blur_prob() > 0 ? Blur(small, random) : small, image.sizes().slice(2)),
                            random.noise_level, random.noise);
  inputs["lowres"] = Crop(inputs["lowres"], random);
  return inputs;
}

TensorMap LowresConditioner::ForSampling(const at::Tensor& small, at::IntArrayRef size,
                                         const std::function<at::Tensor()>& noise) const {
  return NoisedForSampling(Enlarged(small, size), noise);
}

TensorMap LowresConditioner::NoisedForSampling(const at::Tensor& large,
                                               const std::function<at::Tensor()>& noise) const {
  const auto level = static_cast<int64_t>(config_.sample_noise_level() * kNoiseLevels);
  return Noised(large, at::full({large.size(0)}, level, large.options().dtype(at::kLong)),
                noised_ ? noise() : at::Tensor());
}

at::Tensor LowresConditioner::Crop(const at::Tensor& pictures, const RandomInputs& random) const {
  return config_.has_crop_size() ? CropSquares(pictures, random.crop_top, random.crop_left, config_.crop_size())
                                 : pictures;
}

}  // namespace dalle2
