// Softmax and cross entropy. Under autocast, ATen's give fp32 results, which are then cast again. On a GPU these stay
// in 16 bits, and sum in fp32.
#pragma once

#include "dalle2/base/torch.h"

namespace dalle2 {

// For a result that goes into a matrix product.
at::Tensor Softmax(const at::Tensor& x, int64_t dim);

// From logits [..., classes] and labels [...] to losses [...], in fp32.
at::Tensor CrossEntropy(const at::Tensor& logits, const at::Tensor& labels);

}  // namespace dalle2
