// Functions of the last dimension. On a CPU each is one pass, and keeps only its input for its gradient.
#pragma once

#include "dalle2/base/torch.h"

namespace dalle2 {

enum class Activation { kSilu, kGelu };

// The first half times the activation of the second (Shazeer, 2020).
at::Tensor Gated(const at::Tensor& x, Activation activation);

// As at::layer_norm. `bias` may be undefined.
at::Tensor LayerNormalize(const at::Tensor& x, const at::Tensor& gain, const at::Tensor& bias, double epsilon);

// Scales it to unit length.
at::Tensor L2Normalize(const at::Tensor& x);

}  // namespace dalle2
