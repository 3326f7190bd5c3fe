#pragma once

#include "dalle2/base/torch.h"

namespace dalle2 {

// silu(group_norm(x) * gain + bias) of a feature map, where `gain` and `bias` are [channels] or [batch, channels]. On a
// CPU it keeps only `x` for its gradient.
at::Tensor GroupNormSilu(const at::Tensor& x, int64_t groups, double epsilon, const at::Tensor& gain,
                         const at::Tensor& bias);

}  // namespace dalle2
