// The layers of imagen-pytorch 2.1.0 that DALLE2-pytorch does not have, with their parameters' names.
#pragma once

#include <vector>

#include "dalle2/base/rng.h"
#include "dalle2/nn/attention.h"
#include "dalle2/nn/layers.h"

namespace dalle2 {

// All of its attention is by cosine, with learned lengths.
inline AttentionOptions ImagenAttention(int64_t heads, int64_t head_dim) {
  return {.heads = heads, .head_dim = head_dim, .cosine = true, .scale = 8, .learned_lengths = true};
}

// RMS norm over the channels, an optional scale and shift, SiLU, 3x3 convolution.
class NormActConv : public Module {
 public:
  NormActConv(int64_t in, int64_t out);
  // `scale_shift` is [batch, 2 * in].
  at::Tensor Forward(const at::Tensor& x, const at::Tensor& scale_shift = {}) const;

 private:
  const at::Tensor* gain_;
  const Conv2d* project_;
};

class ImagenResnet : public Module {
 public:
  struct Options {
    bool gated = false;       // By global context (Cao et al., 2019).
    int64_t context_dim = 0;  // 0: no cross-attention.
    bool linear = false;
    int64_t heads = 8;
    int64_t head_dim = 64;
  };

  ImagenResnet(int64_t in, int64_t out, int64_t time_dim, const Options& options);
  at::Tensor Forward(const at::Tensor& x, const at::Tensor& time, const at::Tensor& context) const;

 private:
  at::Tensor Gate(const at::Tensor& h) const;

  bool linear_;
  const Linear* time_mlp_;
  const NormActConv* block1_;
  const NormActConv* block2_;
  const CrossAttention* cross_attention_ = nullptr;
  const Conv2d* shortcut_ = nullptr;
  const Conv2d* pool_ = nullptr;
  const Conv2d* squeeze_ = nullptr;
  const Conv2d* excite_ = nullptr;
};

// On a sequence, without the residual.
class FeedForward : public Module {
 public:
  // `as_map` stores the weights in the shapes of 1x1 convolutions.
  FeedForward(int64_t dim, double mult, bool as_map = false);
  at::Tensor Forward(const at::Tensor& x) const;

 private:
  std::vector<const GainNorm*> norms_;
  std::vector<const at::Tensor*> weights_;
};

// softmax(Q) (softmax(K)^T V) over a feature map and a context, after depthwise convolutions.
class ConvLinearAttention : public Module {
 public:
  ConvLinearAttention(int64_t dim, int64_t heads, int64_t head_dim, int64_t context_dim);
  // Adds its result to `map`, and returns that as a sequence.
  at::Tensor Forward(const at::Tensor& map, const at::Tensor& context, const Rng& rng) const;

 private:
  int64_t heads_;
  const GainNorm* norm_;
  std::vector<std::pair<const Conv2d*, const Conv2d*>> qkv_;
  const LayerNorm* context_norm_;
  const Linear* to_context_;
  const Conv2d* to_out_;
  const GainNorm* out_norm_;
};

// Attention and a feed-forward layer on a feature map.
class TransformerLayer : public Module {
 public:
  TransformerLayer(int64_t dim, const AttentionOptions& options, bool linear, double ff_mult, int64_t context_dim);
  at::Tensor Forward(const at::Tensor& map, const at::Tensor& context, const Rng& rng) const;

 private:
  const SelfAttention* attention_ = nullptr;
  const ConvLinearAttention* linear_ = nullptr;
  const FeedForward* feed_forward_;
};

// A 3x3 and a 1x1 convolution, added.
class TwoConvolutions : public Module {
 public:
  TwoConvolutions(int64_t in, int64_t out)
      : wide_(Add<Conv2d>("fns.0", in, out, ConvOptions{.kernel = 3})), narrow_(Add<Conv2d>("fns.1", in, out)) {}
  at::Tensor Forward(const at::Tensor& x) const { return wide_->Forward(x) + narrow_->Forward(x); }

 private:
  const Conv2d* wide_;
  const Conv2d* narrow_;
};

}  // namespace dalle2
