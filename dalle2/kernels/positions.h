// What tells a transformer where its tokens stand. On a GPU each is one kernel.
#pragma once

#include "dalle2/base/torch.h"

namespace dalle2 {

// Turns each pair of neighbours among the first dimensions of `x` by an angle. `cos` and `sin` have one for each pair.
at::Tensor Rotate(const at::Tensor& x, const at::Tensor& cos, const at::Tensor& sin);

// DALLE-pytorch's token shift. `x` is [batch, tokens, dim]: `text` tokens, and then an image of `side` columns, row by
// row. An image token takes its first quarter from the token above, and its second from the one to its left. A text
// token takes both from the one before it. Where there is no such token, the quarter is zero.
at::Tensor ShiftTokens(const at::Tensor& x, int64_t text, int64_t side);

}  // namespace dalle2
