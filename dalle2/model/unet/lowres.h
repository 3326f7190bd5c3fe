// The small image that an upsampler is given (Ho et al., 2021). Images are [batch, channels, height, width].
#pragma once

#include <functional>

#include "absl/status/statusor.h"
#include "dalle2/base/rng.h"
#include "dalle2/config/config.pb.h"
#include "dalle2/diffusion/process.h"

namespace dalle2 {

// What the stage before would have drawn for `image`, if it draws `from_size` pixels for each `size` of this stage.
at::Tensor ShrinkPictures(const at::Tensor& image, int64_t from_size, int64_t size, bool nearest);

// A square of each image. The corners are int64 [batch].
at::Tensor CropSquares(const at::Tensor& pictures, const at::Tensor& top, const at::Tensor& left, int64_t side);

class LowresConditioner {
 public:
  // Everything that is random about it in training.
  struct RandomInputs {
    at::Tensor blur_sigma;
    at::Tensor blur_radius;  // 0: no blur.
    at::Tensor noise_level;
    at::Tensor noise;
    at::Tensor crop_top;
    at::Tensor crop_left;
  };

  // An error's message starts with the field's name. `size` is the side of a square image.
  static absl::StatusOr<LowresConditioner> Create(UpsamplerConfig config, bool noised, int64_t size, at::Device device);

  // For images or latents of this [channels, height, width].
  RandomInputs SampleInputs(const Rng& rng, at::IntArrayRef shape) const;

  at::Tensor Shrink(const at::Tensor& image) const;

  // The U-Net's `lowres` and, if it is noised, `lowres_noise_level`. Both take images in [0, 1].
  TensorMap ForTraining(const at::Tensor& image, const RandomInputs& random) const;
  TensorMap ForSampling(const at::Tensor& small, at::IntArrayRef size, const std::function<at::Tensor()>& noise) const;

  // The same for `large`, which is ready but for the noise.
  TensorMap Noised(const at::Tensor& large, const at::Tensor& level, const at::Tensor& noise) const;
  TensorMap NoisedForSampling(const at::Tensor& large, const std::function<at::Tensor()>& noise) const;

  // The part that is trained on.
  at::Tensor Crop(const at::Tensor& pictures, const RandomInputs& random) const;

 private:
  LowresConditioner(UpsamplerConfig config, bool noised, int64_t size, DiffusionProcess process)
      : config_(std::move(config)), noised_(noised), size_(size), process_(std::move(process)) {}

  at::Tensor Blur(const at::Tensor& pictures, const RandomInputs& random) const;
  at::Tensor Cubic(const at::Tensor& image, at::IntArrayRef size) const;
  at::Tensor Enlarged(const at::Tensor& small, at::IntArrayRef size) const;

  UpsamplerConfig config_;
  bool noised_;
  int64_t size_;
  DiffusionProcess process_;
};

}  // namespace dalle2
