// The attention layers of DALLE2-pytorch and imagen-pytorch. Each maps a sequence to a sequence, normalises before and
// after, and adds the result to its input.
#pragma once

#include "dalle2/base/torch.h"
#include "dalle2/nn/layers.h"
#include "dalle2/nn/module.h"

namespace dalle2 {

struct AttentionOptions {
  int64_t heads;
  int64_t head_dim;
  bool cosine;                   // Queries and keys get unit length first.
  double scale;                  // Of the logits.
  bool learned_lengths = false;  // With `cosine`: each of their dimensions then gets a gain.
  bool stable_norms = false;     // See GainNorm.
};

// Attention as its options say, on [batch, heads, tokens, head_dim]. Keys and values may have one head.
class AttentionCore : public Module {
 public:
  explicit AttentionCore(const AttentionOptions& options);
  at::Tensor Attend(at::Tensor q, at::Tensor k, const at::Tensor& v) const;

 protected:
  AttentionOptions options_;

 private:
  const at::Tensor* q_scale_ = nullptr;
  const at::Tensor* k_scale_ = nullptr;
};

// What self- and cross-attention share: their projections and norms, and a learned null key and value at index 0.
class NullKeyAttention : public AttentionCore {
 protected:
  NullKeyAttention(int64_t dim, int64_t context_dim, int64_t key_heads, const AttentionOptions& options);

  // From [batch, tokens, 2 * heads * head_dim] to the keys and the values.
  Tensors WithNull(const at::Tensor& kv, int64_t heads) const;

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
  // With a context_dim it also attends to a context.
  SelfAttention(int64_t dim, const AttentionOptions& options, int64_t context_dim = 0);
  at::Tensor Forward(const at::Tensor& x, const at::Tensor& context = {}) const;

 private:
  const LayerNorm* context_norm_ = nullptr;
  const Linear* to_context_ = nullptr;
};

// Ordinary multi-head attention to `context`.
class CrossAttention : public NullKeyAttention {
 public:
  CrossAttention(int64_t dim, int64_t context_dim, const AttentionOptions& options)
      : NullKeyAttention(dim, context_dim, options.heads, options) {}
  at::Tensor Forward(const at::Tensor& x, const at::Tensor& context) const;
  // As softmax(Q) (softmax(K)^T V), times the options' scale.
  at::Tensor ForwardLinear(const at::Tensor& x, const at::Tensor& context) const;

 private:
  at::Tensor AttendToFew(const at::Tensor& normed, const at::Tensor& k, const at::Tensor& v) const;
};

struct LinearAttentionOptions {
  int64_t heads;
  int64_t head_dim;
  bool unit_values;    // Values get unit length.
  bool divide_values;  // By the number of tokens.
  bool stable_norms;
};

// softmax(Q) (softmax(K)^T V), linear in the number of tokens (Shen et al., 2018).
class LinearAttention : public Module {
 public:
  LinearAttention(int64_t dim, const LinearAttentionOptions& options);
  at::Tensor Forward(const at::Tensor& x) const;

 private:
  LinearAttentionOptions options_;
  const GainNorm* norm_;
  const Conv2d* to_qkv_;
  const Conv2d* to_out_;
  const GainNorm* out_norm_;
};

}  // namespace dalle2
