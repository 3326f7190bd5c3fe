// Attention whose fastest arrangement differs between a CPU and a GPU.
#pragma once

#include "dalle2/base/rng.h"
#include "dalle2/base/torch.h"

namespace dalle2 {

// Scaled dot-product attention on [batch, heads, tokens, head_dim]. `k` and `v` may have one head, which all query
// heads share.
at::Tensor Attention(const at::Tensor& q, const at::Tensor& k, const at::Tensor& v, double scale);

// The same with one key and value head, [batch, keys, head_dim], a bias on the logits, [heads, queries, keys], and
// dropout on the weights.
at::Tensor AttendWithBias(const at::Tensor& q, const at::Tensor& k, const at::Tensor& v, const at::Tensor& bias,
                          double scale, const Rng& rng, double dropout);

// The same in plain operators, with the logits in fp32. The bias may also be [batch, heads, queries, keys].
at::Tensor AttendWithFp32Logits(const at::Tensor& q, const at::Tensor& k, const at::Tensor& v, const at::Tensor& bias,
                                double scale, const Rng& rng, double dropout);

// Attention from `x`, [batch, tokens, dim], to a few keys and values, [batch, heads * keys, dim], into which each
// head's query and output projections have been folded. Returns [batch, tokens, dim].
at::Tensor AttendToProjected(const at::Tensor& x, const at::Tensor& keys, const at::Tensor& values, int64_t heads);

}  // namespace dalle2
