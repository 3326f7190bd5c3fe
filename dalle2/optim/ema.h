// An exponential moving average of the weights, on the schedule of ema-pytorch.
#pragma once

#include "dalle2/base/torch.h"
#include "dalle2/config/config.pb.h"

namespace dalle2 {

inline bool EmaMovesAt(const EmaConfig& config, int64_t step) {
  return config.enabled() && (step - 1) % config.update_every() == 0;
}

// The share of the old average that stays, if it moves at `step`.
double EmaDecay(const EmaConfig& config, int64_t step);

// After the optimizer's step `step`, from 1, if the average moves at it. `skipped` is 1 or 0, on their device.
void UpdateEma(const EmaConfig& config, int64_t step, const at::Tensor& skipped, const at::Tensor& weights,
               const at::Tensor& average);

}  // namespace dalle2
