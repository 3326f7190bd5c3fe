// Training and sampling of a diffusion transformer, on pixels or on a VAE's latents. transformer.h has its network.
#pragma once

#include <memory>

#include "absl/status/statusor.h"
#include "dalle2/config/config.pb.h"
#include "dalle2/diffusion/process.h"
#include "dalle2/diffusion/sample_options.h"
#include "dalle2/nn/network.h"

namespace dalle2 {

inline bool CanBeGuided(const DitConfig& config) { return config.cond_drop_prob() > 0; }

// Of the transformer's input for an image of that size.
std::vector<int64_t> InputShape(const DitConfig& config, const ImageSize& size);

class Dit : public Objective {
 public:
  static absl::StatusOr<std::unique_ptr<Dit>> Create(DitConfig config, int64_t image_size, at::Device device);

  // With its defaults written out.
  const DitConfig& config() const { return config_; }

  Example Prepare(const TensorMap& batch, const Rng& rng, int64_t step, const InferFn& infer) const override;
  at::Tensor Loss(const TensorMap& outputs, const TensorMap& targets) const override;

  // Images in [0, 1], or latents. Without a size in `options` they are like the batch's own, or else square.
  at::Tensor Generate(const TensorMap& batch, const Rng& rng, const InferFn& infer,
                      const SampleOptions& options = {}) const;

 private:
  Dit(DitConfig config, int64_t image_size, DiffusionProcess process)
      : config_(std::move(config)), image_size_(image_size), process_(std::move(process)) {}

  // The batch's text where `keep` is true, and the empty caption elsewhere.
  at::Tensor Text(const TensorMap& batch, const at::Tensor& keep) const;
  std::vector<int64_t> ShapeToGenerate(const TensorMap& batch, const SampleOptions& options) const;

  DitConfig config_;
  int64_t image_size_;
  DiffusionProcess process_;
};

}  // namespace dalle2
