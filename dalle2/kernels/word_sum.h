#pragma once

#include "dalle2/base/torch.h"

namespace dalle2 {

// As words.sum(), for a contiguous int64 tensor. The sum wraps around. A CPU reads the words in several streams at
// once, which takes about half of ATen's time when they are not in its cache.
at::Tensor WordSum(const at::Tensor& words);

}  // namespace dalle2
