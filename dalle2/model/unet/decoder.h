// DALL-E 2's decoder (Ramesh et al., 2022, section 2.1): what its U-Net is trained to do, and how it samples.
//
// A batch holds `image`, [batch, channels, height, width] in [0, 1], and those of `image_embed` and `text_encodings`
// that the U-Net reads. With decoder.latent it holds `latent` too, and for an upsampler `lowres_latent`, and what is
// drawn is a latent.
#pragma once

#include <memory>
#include <optional>

#include "absl/status/statusor.h"
#include "dalle2/config/config.pb.h"
#include "dalle2/diffusion/process.h"
#include "dalle2/diffusion/samplers.h"
#include "dalle2/model/unet/lowres.h"
#include "dalle2/nn/network.h"

namespace dalle2 {

class Decoder : public Objective {
 public:
  // Everything that is random about a training example.
  struct RandomInputs {
    at::Tensor time;
    at::Tensor noise;
    at::Tensor keep_image;
    at::Tensor keep_text;
    bool self_condition;
    LowresConditioner::RandomInputs lowres;
  };

  // Checks the config. An error names the key.
  static absl::StatusOr<std::unique_ptr<Decoder>> Create(DecoderConfig config, int64_t image_size, at::Device device);

  // With the U-Net's defaults written out.
  const DecoderConfig& config() const { return config_; }
  const DiffusionProcess& process() const { return process_; }
  // Of one image, or its latent.
  std::vector<int64_t> shape(const SampleOptions& options = {}) const;
  int64_t SamplingSteps() const { return DecoderSampler(config_.sampler(), process_).steps(); }

  Example Prepare(const TensorMap& batch, const Rng& rng, int64_t step, const InferFn& infer) const override;
  Example PrepareWith(const TensorMap& batch, const RandomInputs& random, const InferFn& infer) const;
  at::Tensor Loss(const TensorMap& outputs, const TensorMap& targets) const override;

  // An image in [0, 1] for each sample of `rng`, by the config's sampler. Besides the conditions, `batch` may hold
  // those of a negative prompt, init_noise, start_image or start_latent, inpaint_image with inpaint_keep, and an
  // upsampler's lowres_image. Without the last, `image` is shrunk.
  at::Tensor Generate(const TensorMap& batch, const Rng& rng, const InferFn& infer,
                      const SampleOptions& options = {}) const;
  at::Tensor GenerateFrom(const TensorMap& batch, const at::Tensor& start, const NoiseSource& noise,
                          const InferFn& infer, const SampleOptions& options = {}) const;

 private:
  Decoder(DecoderConfig config, int64_t image_size, DiffusionProcess process, std::optional<LowresConditioner> lowres)
      : config_(std::move(config)), image_size_(image_size), process_(std::move(process)), lowres_(std::move(lowres)) {}

  TensorMap Conditions(const TensorMap& batch, const at::Tensor& keep_image, const at::Tensor& keep_text) const;
  TensorMap GuidedAwayFrom(const TensorMap& batch, const at::Tensor& keep) const;

  DecoderConfig config_;
  int64_t image_size_;  // As the U-Net sees it.
  DiffusionProcess process_;
  std::optional<LowresConditioner> lowres_;
};

// Whether it is trained both with and without a condition.
bool CanBeGuided(const DecoderConfig& config);

}  // namespace dalle2
