// A stage of Imagen (Saharia et al., 2022): what its U-Net is trained to do, and how it samples.
//
// A batch holds `image`, [batch, channels, height, width] in [0, 1], and `text_encodings`.
#pragma once

#include <memory>

#include "absl/status/statusor.h"
#include "dalle2/config/config.pb.h"
#include "dalle2/diffusion/samplers.h"
#include "dalle2/nn/network.h"

namespace dalle2 {

class Imagen : public Objective {
 public:
  // Everything that is random about a training example.
  struct RandomInputs {
    at::Tensor level;  // A time in [0, 1]. If elucidated, a normal draw.
    at::Tensor noise;
    at::Tensor keep_text;
    bool self_condition;
    at::Tensor lowres_time;
    at::Tensor lowres_noise;
    at::Tensor crop_top;
    at::Tensor crop_left;
  };

  // Checks the config. An error names the key.
  static absl::StatusOr<std::unique_ptr<Imagen>> Create(ImagenConfig config, int64_t image_size);

  // With the U-Net's defaults written out.
  const ImagenConfig& config() const { return config_; }
  int64_t SamplingSteps() const { return MakeSampler().steps(); }

  Example Prepare(const TensorMap& batch, const Rng& rng, int64_t step, const InferFn& infer) const override;
  Example PrepareWith(const TensorMap& batch, const RandomInputs& random, const InferFn& infer) const;
  at::Tensor Loss(const TensorMap& outputs, const TensorMap& targets) const override;

  // Takes the same batch as Decoder::Generate.
  at::Tensor Generate(const TensorMap& batch, const Rng& rng, const InferFn& infer,
                      const SampleOptions& options = {}) const;
  at::Tensor GenerateFrom(const TensorMap& batch, const at::Tensor& start, const NoiseSource& noise,
                          const InferFn& infer, const SampleOptions& options = {}) const;

 private:
  Imagen(ImagenConfig config, int64_t image_size) : config_(std::move(config)), image_size_(image_size) {}

  TensorMap Text(const TensorMap& batch, const at::Tensor& keep) const;
  at::Tensor Enlarged(const TensorMap& batch, at::IntArrayRef size) const;
  Sampler MakeSampler() const;
  TensorMap Lowres(const at::Tensor& large, const at::Tensor& time, const at::Tensor& noise) const;

  ImagenConfig config_;
  int64_t image_size_;
};

inline bool CanBeGuided(const ImagenConfig& config) {
  return config.unet().cond_on_text() && config.cond_drop_prob() > 0;
}

}  // namespace dalle2
