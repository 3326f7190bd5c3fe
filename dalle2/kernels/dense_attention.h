// Attention in which each query sees each key. On a CPU, LibTorch's own calls MKL for its products, and this uses ours.
// A thread takes a tile of one head's queries from logits to output, and the backward pass works the weights out again.
#pragma once

#include "dalle2/base/torch.h"

namespace dalle2 {

// Scaled dot-product attention on [batch, tokens, heads, head_dim], where the projections left it. `key_bias` is added
// to each key's logits. It is [batch, keys] and gets no gradient, or it is undefined.
at::Tensor DenseAttention(const at::Tensor& q, const at::Tensor& k, const at::Tensor& v, const at::Tensor& key_bias);

}  // namespace dalle2
