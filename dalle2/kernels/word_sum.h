#pragma once

#include "dalle2/base/torch.h"

namespace dalle2 {

// The sum of a contiguous CPU tensor's memory as int64 words, which wraps around. It reads several streams at once, and
// so takes about half of ATen's time when the memory is not in the cache.
int64_t WordSum(const at::Tensor& tensor);

}  // namespace dalle2
