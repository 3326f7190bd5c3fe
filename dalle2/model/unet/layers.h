// The U-Net's convolutional layers. Parameter names are DALLE2-pytorch's, so that weights move in both directions.
#pragma once

#include <span>
#include <vector>

#include "dalle2/base/torch.h"
#include "dalle2/nn/attention.h"
#include "dalle2/nn/layers.h"
#include "dalle2/nn/module.h"

namespace dalle2 {

// 3x3 convolution, group norm, an optional scale and shift, SiLU.
class ConvNormAct : public Module {
 public:
  ConvNormAct(int64_t in, int64_t out, int64_t groups, bool standardize);
  // `scale_shift` is [batch, 2 * out]. `residual` is added to the result.
  at::Tensor Forward(const at::Tensor& x, const at::Tensor& scale_shift = {}, const at::Tensor& residual = {}) const;

 private:
  const Conv2d* project_;
  const GroupNorm* norm_;
};

struct ResnetOptions {
  int64_t in;
  int64_t out;
  int64_t time_dim;
  int64_t context_dim;  // 0: no cross-attention.
  int64_t groups;
  bool standardize;
  bool cosine_attention;
  bool stable_norms;
};

class ResnetBlock : public Module {
 public:
  explicit ResnetBlock(const ResnetOptions& options);
  // `time` is [batch, time_dim] and `context` [batch, tokens, context_dim].
  at::Tensor Forward(const at::Tensor& x, const at::Tensor& time, const at::Tensor& context) const;

 private:
  const Linear* time_mlp_;
  const CrossAttention* cross_attention_ = nullptr;
  const ConvNormAct* block1_;
  const ConvNormAct* block2_;
  const Conv2d* shortcut_ = nullptr;
};

// Convolutions of several kernel sizes side by side (CrossFormer).
class CrossEmbed : public Module {
 public:
  CrossEmbed(int64_t in, int64_t out, std::span<const int32_t> ascending_kernels, int64_t stride);
  at::Tensor Forward(const at::Tensor& x) const;

 private:
  std::vector<const Conv2d*> convolutions_;
};

// Halves the size by moving each 2x2 square into channels (Sunkara and Luo, 2022).
class Downsample : public Module {
 public:
  Downsample(int64_t in, int64_t out);
  at::Tensor Forward(const at::Tensor& x) const;

 private:
  const Conv2d* project_;
};

// Doubles the size.
class Upsample : public Module {
 public:
  Upsample(int64_t in, int64_t out, bool pixel_shuffle);
  at::Tensor Forward(const at::Tensor& x) const;

 private:
  bool pixel_shuffle_;
  const Conv2d* project_;
};

// Doubles the size by a transposed 4x4 convolution.
class TransposedUpsample : public Module {
 public:
  TransposedUpsample(int64_t in, int64_t out);
  at::Tensor Forward(const at::Tensor& x) const;

 private:
  const at::Tensor* weight_;
  const at::Tensor* bias_;
};

}  // namespace dalle2
