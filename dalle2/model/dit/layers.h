// The layers of PixArt's transformer, with diffusers' parameter names. Tokens are [batch, tokens, dim], in fp32.
#pragma once

#include <string>
#include <vector>

#include "dalle2/config/config.pb.h"
#include "dalle2/nn/layers.h"

namespace dalle2 {

inline int64_t WidthOf(const DitTransformerConfig& config) {
  return int64_t{config.num_attention_heads()} * config.attention_head_dim();
}

// Glorot and Bengio's start for a weight, which the DiT paper uses.
Init Xavier(int64_t in, int64_t out);

// A linear layer, and then GELU's approximation by tanh. The bias starts at 0.
class GeluLayer : public Module {
 public:
  GeluLayer(int64_t in, int64_t out, Init weight);
  at::Tensor Forward(const at::Tensor& x) const;

 private:
  const at::Tensor* weight_;
  const at::Tensor* bias_;
};

// Attention from `x` to itself, or to a context of the same width.
class DitAttention : public Module {
 public:
  DitAttention(const DitTransformerConfig& config, Init out_weight);
  at::Tensor Forward(const at::Tensor& x) const;
  // `context_bias` is [batch, context tokens], and is added to the logits.
  at::Tensor Forward(const at::Tensor& x, const at::Tensor& context, const at::Tensor& context_bias) const;

 private:
  enum Projection { kQuery, kKey, kValue };

  // Those from `first` to `last` as one matrix product. The result is [batch, tokens, parts, heads, head_dim].
  at::Tensor Project(const at::Tensor& x, Projection first, Projection last) const;

  int64_t heads_;
  std::vector<const at::Tensor*> weights_;
  std::vector<const at::Tensor*> biases_;  // Or none.
  const Linear* to_out_;
};

// Self-attention, cross-attention to the text, and an MLP. The noise level sets the scales and shifts of the two norms,
// and gates what self-attention and the MLP add. All layers share that modulation, and each adds a table of its own.
class DitLayer : public Module {
 public:
  explicit DitLayer(const DitTransformerConfig& config);
  // `modulation` is [batch, 6, dim].
  at::Tensor Forward(at::Tensor x, const at::Tensor& modulation, const at::Tensor& context,
                     const at::Tensor& context_bias) const;

 private:
  double epsilon_;
  const at::Tensor* table_;
  const DitAttention* self_attention_;
  const DitAttention* cross_attention_;
  const GeluLayer* mlp_in_;
  const Linear* mlp_out_;
};

}  // namespace dalle2
