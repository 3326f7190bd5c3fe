#pragma once

#include "dalle2/base/torch.h"

namespace dalle2 {

// As at::gelu(at::linear(x, weight, bias), "tanh"). On a CPU, one pass adds the bias and applies the GELU. It takes one
// exponential, which costs far less than ATen's tanh.
at::Tensor LinearGelu(const at::Tensor& x, const at::Tensor& weight, const at::Tensor& bias);

}  // namespace dalle2
