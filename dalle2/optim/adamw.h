// AdamW on flat buffers. All decisions of a step are tensors on the device, so the host never waits for it.
#pragma once

#include <vector>

#include "dalle2/base/torch.h"
#include "dalle2/config/config.pb.h"

namespace dalle2 {

// For step 1 and on: linear warm-up times cosine and exponential decay.
double LearningRate(const OptimizerConfig& config, int64_t step);

class AdamW {
 public:
  // Flat, and of one length.
  struct Slice {
    at::Tensor weights;
    at::Tensor gradients;
    at::Tensor first_moments;
    at::Tensor second_moments;
    bool decays;
    int group = 0;  // See groups.h.
  };
  // Scalars.
  struct Decision {
    at::Tensor grad_norm;  // Before clipping.
    at::Tensor skipped;    // 1 or 0, as a float.
    at::Tensor divisor;    // The loss scale times the clipping factor.
    at::Tensor updates;    // How many steps were not skipped.

    // Copies all four to the host in one transfer, which waits for the device.
    Decision OnHost() const {
      const at::Tensor all = at::stack({grad_norm, skipped, divisor, updates}).cpu();
      return {all[0], all[1], all[2], all[3]};
    }
  };

  AdamW(OptimizerConfig config, at::Device device) : config_(std::move(config)), updates_(at::zeros({}, device)) {}

  // Begins a step. The gradients, and so their norm, are `loss_scale` times too large. If they or `loss` are not
  // finite, the step changes nothing.
  Decision Decide(const at::Tensor& scaled_norm, const at::Tensor& loss, const at::Tensor& loss_scale);
  // Unscales, clips and updates. The decision must be on the slices' device.
  void Update(const std::vector<Slice>& slices, double lr, const Decision& decision) const;

  // The steps that were not skipped. A checkpoint holds it.
  const at::Tensor& updates() const { return updates_; }

 private:
  void UpdateGroup(const std::vector<Slice>& slices, int group, double lr, const Decision& decision) const;

  OptimizerConfig config_;
  at::Tensor updates_;
};

}  // namespace dalle2
