// Attention in which each query sees each key. On a CPU, LibTorch's own calls MKL for its products, and this uses ours.
// A thread takes a tile of one head's queries from logits to output, and the backward pass works the weights out again.
#pragma once

#include "dalle2/base/torch.h"

namespace dalle2 {

// Scaled dot-product attention on what the projections give, which is [batch, tokens, parts, heads, head_dim] each.
// Their parts in order are the queries, the keys and the values. The result is [batch, tokens, heads, head_dim].
//
// `key_bias` is added to each key's logits. It is [batch, keys] and gets no gradient, or it is undefined.
at::Tensor DenseAttention(const Tensors& projections, const at::Tensor& key_bias);

}  // namespace dalle2
