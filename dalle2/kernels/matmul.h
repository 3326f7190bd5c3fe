// Matrix multiplication in fp32. MKL, which LibTorch calls, does not use AVX-512 on processors that are not Intel's.
// docs/measurements.md compares this one with MKL's, oneDNN's and BLIS's.
#pragma once

#include "dalle2/base/torch.h"

namespace dalle2 {

// On a processor that is not Intel's, makes at::mm, addmm, bmm and baddbmm use MultiplyInto for the rest of the
// process, and with them every layer and its gradients. Call it before any thread runs an operator.
void ReplaceMklMatmul();

// c = a b, or c += a b, of matrices or of batches of them. It needs RoutinesFor each, and contiguous rows in c.
void MultiplyInto(const at::Tensor& c, const at::Tensor& a, const at::Tensor& b, bool adds);

}  // namespace dalle2
