// The GPU's kernels that need no reduction, with their gradients. ../rowwise.h and ../positions.h say what they
// compute.
#pragma once

#include "dalle2/base/torch.h"

namespace dalle2::gpu {

at::Tensor Gated(const at::Tensor& x, bool gelu);

// The result is contiguous, and the gradient lies as `x` does.
at::Tensor Rotate(const at::Tensor& x, const at::Tensor& cos, const at::Tensor& sin);

at::Tensor ShiftTokens(const at::Tensor& x, int64_t text, int64_t side);

}  // namespace dalle2::gpu
