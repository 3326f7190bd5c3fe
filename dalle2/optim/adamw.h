// AdamW on flat buffers. All decisions of a step are tensors on the device, so the host never waits for it.
#pragma once

#include <vector>

#include "dalle2/base/torch.h"
#include "dalle2/config/config.pb.h"

namespace dalle2 {

// For step 1 and on: linear warm-up times cosine decay.
double LearningRate(const OptimizerConfig& config, int64_t step);

class AdamW {
 public:
  // Flat, and a multiple of 1024 long.
  struct Slice {
    at::Tensor weights;
    at::Tensor gradients;
    bool decays;
  };
  // Scalars on the device.
  struct Outcome {
    at::Tensor grad_norm;  // Before clipping.
    at::Tensor skipped;    // 1 or 0, as a float.
  };

  AdamW(OptimizerConfig config, std::vector<Slice> slices);

  // Divides the gradients by `loss_scale`, clips them and updates. If they or `loss` are not finite it changes nothing.
  Outcome Step(double lr, const at::Tensor& loss, const at::Tensor& loss_scale);

  // The state to save: a buffer for each slice, and the number of steps that were not skipped.
  const Tensors& first_moments() const { return first_moments_; }
  const Tensors& second_moments() const { return second_moments_; }
  const at::Tensor& updates() const { return updates_; }

 private:
  at::Tensor GradientNorm() const;

  OptimizerConfig config_;
  std::vector<Slice> slices_;
  Tensors first_moments_;
  Tensors second_moments_;
  at::Tensor updates_;
};

}  // namespace dalle2
