#pragma once

#include "dalle2/base/torch.h"

namespace dalle2 {

// As at::conv2d. `bias` may be undefined. On a CPU a filter of 1 by 1 is a matrix product, one of 3 by 3 takes a
// quarter of the multiplications by Winograd's method, and a large one over few channels is a product for each of its
// rows.
at::Tensor Convolve(const at::Tensor& x, const at::Tensor& weight, const at::Tensor& bias, int64_t stride,
                    int64_t padding, int64_t groups);

}  // namespace dalle2
