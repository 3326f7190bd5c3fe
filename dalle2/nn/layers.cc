#include "dalle2/nn/layers.h"

#include <cmath>

#include "dalle2/kernels/convolution.h"
#include "dalle2/kernels/group_norm.h"

namespace dalle2 {
namespace {

constexpr double kEpsilon = 1e-5;

std::optional<at::Tensor> IfAny(const at::Tensor* tensor) {
  return tensor == nullptr ? std::nullopt : std::optional(*tensor);
}

}  // namespace

Init ByFanIn(int64_t fan_in) { return Init::Uniform(1 / std::sqrt(static_cast<double>(fan_in))); }

Linear::Linear(int64_t in, int64_t out, Bias bias) : weight_(AddParameter("weight", {out, in}, ByFanIn(in))) {
  if (bias == Bias::kYes) bias_ = AddParameter("bias", {out}, ByFanIn(in));
}

Linear::Linear(int64_t in, int64_t out, Init weight)
    : weight_(AddParameter("weight", {out, in}, weight)), bias_(AddParameter("bias", {out}, Init::Constant(0))) {}

at::Tensor Linear::Forward(const at::Tensor& x) const { return at::linear(x, *weight_, IfAny(bias_)); }

Conv2d::Conv2d(int64_t in, int64_t out, const ConvOptions& options) : options_(options) {
  in /= options.groups;
  const Init usual = ByFanIn(in * options.kernel * options.kernel);
  weight_ = AddParameter("weight", {out, in, options.kernel, options.kernel}, options.init.value_or(usual));
  if (options.bias == Bias::kYes) bias_ = AddParameter("bias", {out}, options.init ? Init::Constant(0) : usual);
}

at::Tensor Conv2d::Forward(const at::Tensor& x) const {
  at::Tensor weight = *weight_;
  if (options_.standardize) weight = at::layer_norm(weight, weight.sizes().slice(1), {}, {}, kEpsilon);
  return Convolve(x, weight, bias_ == nullptr ? at::Tensor() : *bias_, options_.stride,
                  (options_.kernel - options_.stride) / 2, options_.groups);
}

at::Tensor Conv2d::ForwardTokens(const at::Tensor& x) const { return at::linear(x, weight_->flatten(1), IfAny(bias_)); }

GroupNorm::GroupNorm(int64_t groups, int64_t channels, double epsilon)
    : groups_(groups),
      epsilon_(epsilon),
      weight_(AddParameter("weight", {channels}, Init::Constant(1))),
      bias_(AddParameter("bias", {channels}, Init::Constant(0))) {}

at::Tensor GroupNorm::Forward(const at::Tensor& x) const {
  return at::group_norm(x, groups_, *weight_, *bias_, epsilon_);
}

at::Tensor GroupNorm::ForwardSilu(const at::Tensor& x, const at::Tensor& scale_shift) const {
  if (!scale_shift.defined()) return GroupNormSilu(x, groups_, epsilon_, *weight_, *bias_);
  const Tensors parts = scale_shift.chunk(2, 1);
  const at::Tensor scale = parts[0] + 1;
  return GroupNormSilu(x, groups_, epsilon_, *weight_ * scale, *bias_ * scale + parts[1]);
}

LayerNorm::LayerNorm(int64_t dim, double epsilon)
    : epsilon_(epsilon),
      weight_(AddParameter("weight", {dim}, Init::Constant(1))),
      bias_(AddParameter("bias", {dim}, Init::Constant(0))) {}

at::Tensor LayerNorm::Forward(const at::Tensor& x) const { return LayerNormalize(x, *weight_, *bias_, epsilon_); }

GainNorm::GainNorm(std::vector<int64_t> shape) : gain_(AddParameter("g", std::move(shape), Init::Constant(1))) {}

at::Tensor GainNorm::Forward(const at::Tensor& x) const { return LayerNormalize(x, gain_->flatten(), {}, kEpsilon); }

at::Tensor ToTokens(const at::Tensor& map) { return map.permute({0, 2, 3, 1}).flatten(1, 2); }

at::Tensor ToMap(const at::Tensor& tokens, const at::Tensor& like) {
  return tokens.unflatten(1, {like.size(2), like.size(3)}).permute({0, 3, 1, 2});
}

at::Tensor SplitHeads(const at::Tensor& x, int64_t heads) { return x.unflatten(2, {heads, -1}).transpose(1, 2); }
at::Tensor MergeHeads(const at::Tensor& x) { return x.transpose(1, 2).flatten(2); }

at::Tensor Sinusoid(const at::Tensor& position, int64_t dim) {
  const int64_t half = dim / 2;
  const at::Tensor index = at::arange(half, position.options().dtype(at::kFloat));
  const at::Tensor frequency = (index * (-std::log(10000.0) / static_cast<double>(half - 1))).exp();
  const at::Tensor angle = position.to(at::kFloat).unsqueeze(1) * frequency;
  return at::cat({angle.sin(), angle.cos()}, 1);
}

at::Tensor Rotate(const at::Tensor& x, const at::Tensor& cos, const at::Tensor& sin) {
  const int64_t turned = 2 * cos.size(-1);
  const Tensors parts = x.split_with_sizes({turned, x.size(-1) - turned}, -1);
  const Tensors pair = parts[0].unflatten(-1, {-1, 2}).unbind(-1);
  const at::Tensor rotated = at::stack({pair[0] * cos - pair[1] * sin, pair[1] * cos + pair[0] * sin}, -1);
  return at::cat({rotated.flatten(-2).to(x.scalar_type()), parts[1]}, -1);
}

at::Tensor AsRgb(const at::Tensor& pictures) {
  return pictures.size(1) == 4 ? 1 - (1 - pictures.slice(1, 0, 3)) * pictures.slice(1, 3)
                               : pictures.expand({-1, 3, -1, -1});
}

at::Tensor Cosine(const at::Tensor& a, const at::Tensor& b) { return (L2Normalize(a) * L2Normalize(b)).sum(-1); }

}  // namespace dalle2
