// An exponential moving average of flat weight buffers, on the schedule of ema-pytorch.
#pragma once

#include "dalle2/base/torch.h"
#include "dalle2/config/config.pb.h"

namespace dalle2 {

class Ema {
 public:
  // Starts as a copy of `weights`, and keeps reading them.
  Ema(EmaConfig config, Tensors weights);

  // After the optimizer's step `step`, from 1. `skipped` is 1 or 0, on the device.
  void Update(int64_t step, const at::Tensor& skipped);

  const Tensors& averages() const { return averages_; }

 private:
  EmaConfig config_;
  Tensors weights_;
  Tensors averages_;
};

}  // namespace dalle2
