// CLIP's training (Radford et al., 2021): each image must pick its caption out of the global batch, and each caption
// its image. A batch holds `image` and `tokens`.
#pragma once

#include "dalle2/config/config.pb.h"
#include "dalle2/nn/network.h"

namespace dalle2 {

// Both towers, and the learned temperature.
Network BuildClip(const ClipConfig& resolved, int64_t image_size);

class ContrastiveObjective : public Objective {
 public:
  Example Prepare(const TensorMap& batch, const Rng& rng, int64_t step, const InferFn& infer) const override;
  at::Tensor Loss(const TensorMap& outputs, const TensorMap& targets) const override;
  bool couples_samples() const override { return true; }
};

}  // namespace dalle2
