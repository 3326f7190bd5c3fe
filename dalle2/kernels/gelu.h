#pragma once

#include "dalle2/base/torch.h"

namespace dalle2 {

// As at::gelu(x, "tanh"). On a CPU it takes one exponential, which costs far less than ATen's tanh.
at::Tensor TanhGelu(const at::Tensor& x);

}  // namespace dalle2
