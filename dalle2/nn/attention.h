// The attention layers of DALLE2-pytorch. Each maps a sequence to a sequence, normalises before and after, and leaves
// the residual to its caller.
#pragma once

#include "dalle2/base/torch.h"
#include "dalle2/nn/layers.h"
#include "dalle2/nn/module.h"

namespace dalle2 {

struct AttentionOptions {
  int64_t heads;
  int64_t head_dim;
  bool cosine;   // Queries and keys get unit length first.
  double scale;  // Of the logits.
};

// What self- and cross-attention share: their projections and norms, and a learned null key and value at index 0.
class NullKeyAttention : public Module {
 protected:
  NullKeyAttention(int64_t dim, int64_t context_dim, int64_t key_heads, const AttentionOptions& options);

  AttentionOptions options_;
  const at::Tensor* null_kv_;
  const GainNorm* norm_;
  const Linear* to_q_;
  const Linear* to_kv_;
  const Linear* to_out_;
  const GainNorm* out_norm_;
};

// All query heads share one key and value head (Shazeer, 2019).
class SelfAttention : public NullKeyAttention {
 public:
  SelfAttention(int64_t dim, const AttentionOptions& options) : NullKeyAttention(dim, dim, 1, options) {}
  at::Tensor Forward(const at::Tensor& x) const;
};

// Ordinary multi-head attention to `context`.
class CrossAttention : public NullKeyAttention {
 public:
  CrossAttention(int64_t dim, int64_t context_dim, const AttentionOptions& options)
      : NullKeyAttention(dim, context_dim, options.heads, options) {}
  at::Tensor Forward(const at::Tensor& x, const at::Tensor& context) const;
};

// softmax(Q) (softmax(K)^T V), linear in the number of tokens (Shen et al., 2018).
class LinearAttention : public Module {
 public:
  LinearAttention(int64_t dim, int64_t heads, int64_t head_dim);
  at::Tensor Forward(const at::Tensor& x) const;

 private:
  int64_t heads_;
  const GainNorm* norm_;
  const Conv2d* to_qkv_;
  const Conv2d* to_out_;
  const GainNorm* out_norm_;
};

}  // namespace dalle2
