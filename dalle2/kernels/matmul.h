// Matrix products. MKL, which LibTorch calls, reaches half of the peak on processors that are not Intel's. There,
// linking this file puts ours behind at::mm, addmm, bmm and baddbmm, and so behind every layer and its gradients.
#pragma once

#include "dalle2/base/torch.h"

namespace dalle2 {

// c = a b, or c += a b, of matrices or of batches of them. It needs RoutinesFor each, and contiguous rows in c.
void MultiplyInto(const at::Tensor& c, const at::Tensor& a, const at::Tensor& b, bool adds);

}  // namespace dalle2
