// Elementary layers, with PyTorch's parameter names and initialisers.
//
// A feature map is [batch, channels, height, width], stored channels-last. A sequence is [batch, tokens, dim].
#pragma once

#include <optional>

#include "dalle2/base/torch.h"
#include "dalle2/kernels/positions.h"
#include "dalle2/kernels/rowwise.h"
#include "dalle2/kernels/softmax.h"
#include "dalle2/nn/module.h"

namespace dalle2 {

enum class Bias { kNo, kYes };

class Linear : public Module {
 public:
  Linear(int64_t in, int64_t out, Bias bias = Bias::kYes);
  // The bias starts at 0.
  Linear(int64_t in, int64_t out, Init weight);
  at::Tensor Forward(const at::Tensor& x) const;
  const at::Tensor& weight() const { return *weight_; }

 private:
  const at::Tensor* weight_;
  const at::Tensor* bias_ = nullptr;
};

struct ConvOptions {
  int64_t kernel = 1;
  int64_t stride = 1;
  Bias bias = Bias::kYes;
  bool standardize = false;  // Each filter gets mean 0 and variance 1 before use (Qiao et al., 2019).
  std::optional<Init> init;  // Of the weight. The bias then starts at 0.
  int64_t groups = 1;
  bool before_group_norm = false;  // It runs through GroupNorm::ConvolveAndForwardSilu, which may add its bias.
};

// Padded so that the output is the input's size over the stride.
class Conv2d : public Module {
 public:
  Conv2d(int64_t in, int64_t out, const ConvOptions& options = {});
  at::Tensor Forward(const at::Tensor& x) const;
  // A 1x1 convolution of a feature map that was made a sequence.
  at::Tensor ForwardTokens(const at::Tensor& x) const;
  at::Tensor ForwardWithoutBias(const at::Tensor& x) const { return Convolve(x, {}); }
  at::Tensor bias() const { return bias_ == nullptr ? at::Tensor() : *bias_; }

 private:
  at::Tensor Convolve(const at::Tensor& x, const at::Tensor& bias) const;

  ConvOptions options_;
  const at::Tensor* weight_;
  const at::Tensor* bias_ = nullptr;
};

class GroupNorm : public Module {
 public:
  GroupNorm(int64_t groups, int64_t channels, double epsilon = 1e-5);
  at::Tensor Forward(const at::Tensor& x) const;
  // And then SiLU. Between them is (1 + scale) h + shift, if `scale_shift` is given as [batch, 2 * channels].
  at::Tensor ForwardSilu(const at::Tensor& x, const at::Tensor& scale_shift = {}) const;
  // The same of `conv`'s output, plus `residual` if that is given. A GPU does all but the convolution in one kernel.
  at::Tensor ConvolveAndForwardSilu(const Conv2d& conv, const at::Tensor& x, const at::Tensor& scale_shift,
                                    const at::Tensor& residual) const;

 private:
  int64_t groups_;
  double epsilon_;
  const at::Tensor* weight_;
  const at::Tensor* bias_;
};

class LayerNorm : public Module {
 public:
  explicit LayerNorm(int64_t dim, double epsilon = 1e-5);
  at::Tensor Forward(const at::Tensor& x) const;
  // residual + scale * Forward(x), where `scale` has an element for each dimension.
  at::Tensor AddScaledTo(const at::Tensor& residual, const at::Tensor& x, const at::Tensor& scale) const;

 private:
  double epsilon_;
  const at::Tensor* weight_;
  const at::Tensor* bias_;
};

// Layer norm with a gain and no bias. DALLE2-pytorch raises its epsilon in 16 bits. Here the statistics are fp32 and
// the epsilon is fixed, so that the function does not depend on the precision.
class GainNorm : public Module {
 public:
  // The gain is stored as `shape`: {dim}, or {1, dim, 1, 1} where the original normalises a feature map.
  // A `stable` norm first divides by the signed maximum (after Ding et al., 2021), which flips a vector that is all
  // negative.
  explicit GainNorm(std::vector<int64_t> shape, bool stable = false);
  explicit GainNorm(int64_t dim, bool stable = false) : GainNorm(std::vector<int64_t>{dim}, stable) {}
  // Adds `residual`, if that is given.
  at::Tensor Forward(const at::Tensor& x, const at::Tensor& residual = {}) const;
  // Between SwiGLU and dropout.
  at::Tensor ForwardGated(const at::Tensor& x, const Rng& rng, double dropout) const;

 private:
  const at::Tensor* gain_;
  bool stable_;
};

// PyTorch's usual start for a layer with this many inputs to each unit.
Init ByFanIn(int64_t fan_in);

// Between a feature map and a sequence of its pixels. Neither copies a channels-last map.
at::Tensor ToTokens(const at::Tensor& map);
at::Tensor ToMap(const at::Tensor& tokens, const at::Tensor& like);

// [batch, tokens, heads * head_dim] to [batch, heads, tokens, head_dim], and back.
at::Tensor SplitHeads(const at::Tensor& x, int64_t heads);
at::Tensor MergeHeads(const at::Tensor& x);

// [batch] to [batch, dim]: sines, then cosines, of frequencies from 1 down to 1/10000.
at::Tensor Sinusoid(const at::Tensor& position, int64_t dim);

// Images in [0, 1] with three channels. Transparency is laid on white.
at::Tensor AsRgb(const at::Tensor& pictures);

// Of the angle between vectors along the last dimension.
at::Tensor Cosine(const at::Tensor& a, const at::Tensor& b);

}  // namespace dalle2
