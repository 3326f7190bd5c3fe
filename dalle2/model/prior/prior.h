// DALL-E 2's prior (Ramesh et al., 2022, section 2.2): what its network is trained to do, and how it predicts.
//
// A batch holds `image_embed`, `text_embed` and, if the network reads them, `text_encodings`.
#pragma once

#include <memory>

#include "absl/status/statusor.h"
#include "dalle2/config/config.pb.h"
#include "dalle2/diffusion/process.h"
#include "dalle2/diffusion/samplers.h"
#include "dalle2/nn/network.h"

namespace dalle2 {

class Prior : public Objective {
 public:
  // Everything that is random about a training example.
  struct RandomInputs {
    at::Tensor time;
    at::Tensor noise;
    at::Tensor keep_image;
    at::Tensor keep_text;
    bool self_condition;
  };

  // Checks the config. An error names the key.
  static absl::StatusOr<std::unique_ptr<Prior>> Create(PriorConfig config, at::Device device);

  // With its defaults written out.
  const PriorConfig& config() const { return config_; }
  const DiffusionProcess& process() const { return process_; }

  Example Prepare(const TensorMap& batch, const Rng& rng, int64_t step, const InferFn& infer) const override;
  Example PrepareWith(const TensorMap& batch, const RandomInputs& random, const InferFn& infer) const;
  at::Tensor Loss(const TensorMap& outputs, const TensorMap& targets) const override;

  // An image embedding for each sample of `rng`: of sampler.best_of, the nearest to its text. `batch` needs no
  // `image_embed`, and may hold `init_noise`, [batch, best_of, dim], and a negative prompt's text.
  at::Tensor Predict(const TensorMap& batch, const PriorSamplerConfig& sampler, const Rng& rng,
                     const InferFn& infer) const;
  // `start` and the noise are [batch * best_of, dim].
  at::Tensor PredictWith(const TensorMap& batch, const PriorSamplerConfig& sampler, at::Tensor start,
                         const NoiseSource& noise, const InferFn& infer) const;

 private:
  Prior(PriorConfig config, DiffusionProcess process) : config_(std::move(config)), process_(std::move(process)) {}

  TensorMap Conditions(const TensorMap& batch, const at::Tensor& keep_image, const at::Tensor& keep_text) const;
  at::Tensor Stored(const at::Tensor& embed) const;
  at::Tensor ToScale(const at::Tensor& embed) const;

  PriorConfig config_;
  DiffusionProcess process_;
};

}  // namespace dalle2
