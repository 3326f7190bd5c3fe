// Elementary layers, with PyTorch's parameter names and initialisers.
//
// A feature map is [batch, channels, height, width], stored channels-last. A sequence is [batch, tokens, dim].
#pragma once

#include <optional>

#include "dalle2/base/torch.h"
#include "dalle2/kernels/rowwise.h"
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
};

// Padded so that the output is the input's size over the stride.
class Conv2d : public Module {
 public:
  Conv2d(int64_t in, int64_t out, const ConvOptions& options = {});
  at::Tensor Forward(const at::Tensor& x) const;
  // A 1x1 convolution of a feature map that was made a sequence.
  at::Tensor ForwardTokens(const at::Tensor& x) const;

 private:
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
  explicit GainNorm(std::vector<int64_t> shape);
  explicit GainNorm(int64_t dim) : GainNorm(std::vector<int64_t>{dim}) {}
  at::Tensor Forward(const at::Tensor& x) const;

 private:
  const at::Tensor* gain_;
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

// Turns each pair of neighbours among the first dimensions of `x` by an angle. `cos` and `sin` have one for each pair.
at::Tensor Rotate(const at::Tensor& x, const at::Tensor& cos, const at::Tensor& sin);

// Images in [0, 1] with three channels. Transparency is laid on white.
at::Tensor AsRgb(const at::Tensor& pictures);

// Of the angle between vectors along the last dimension.
at::Tensor Cosine(const at::Tensor& a, const at::Tensor& b);

}  // namespace dalle2
