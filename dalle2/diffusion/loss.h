#pragma once

#include "dalle2/base/torch.h"
#include "dalle2/diffusion/process.h"

namespace dalle2 {

struct DiffusionExample {
  at::Tensor x0;  // Images are in [-1, 1].
  at::Tensor t;
  at::Tensor noise;
  at::Tensor noisy;
};

// [batch]
at::Tensor MeanError(DiffusionConfig::Loss type, const at::Tensor& prediction, const at::Tensor& target);

// The weighted error of the network's `output` and, with a learned variance, the variational bound. [batch], fp32.
at::Tensor DiffusionLoss(const DiffusionProcess& process, const at::Tensor& output, const DiffusionExample& example);

}  // namespace dalle2
