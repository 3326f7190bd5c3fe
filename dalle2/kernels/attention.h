// Attention whose fastest arrangement differs between a CPU and a GPU. Both arrangements are ATen's operators.
#pragma once

#include "dalle2/base/torch.h"

namespace dalle2 {

// Scaled dot-product attention on [batch, heads, tokens, head_dim]. `k` and `v` may have one head, which all query
// heads share.
at::Tensor Attention(const at::Tensor& q, const at::Tensor& k, const at::Tensor& v, double scale);

// Attention from `x`, [batch, tokens, dim], to a few keys and values, [batch, heads * keys, dim], into which each
// head's query and output projections have been folded. Returns [batch, tokens, dim].
at::Tensor AttendToProjected(const at::Tensor& x, const at::Tensor& keys, const at::Tensor& values, int64_t heads);

}  // namespace dalle2
