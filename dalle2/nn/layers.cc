#include "dalle2/nn/layers.h"

#include <cmath>

#include "dalle2/kernels/convolution.h"
#include "dalle2/kernels/gpu/selection.h"
#include "dalle2/kernels/group_norm.h"

namespace dalle2 {
namespace {

constexpr double kEpsilon = 1e-5;

std::optional<at::Tensor> IfAny(const at::Tensor* tensor) {
  return tensor == nullptr ? std::nullopt : std::optional(*tensor);
}

}  // namespace

Init ByFanIn(int64_t fan_in) { return Init::Uniform(1 / std::sqrt(static_cast<double>(fan_in))); }

Linear::Linear(int64_t in, int64_t out, Bias bias) : weight_(AddProductParameter("weight", {out, in}, ByFanIn(in))) {
  if (bias == Bias::kYes) bias_ = AddProductParameter("bias", {out}, ByFanIn(in));
}

Linear::Linear(int64_t in, int64_t out, Init weight)
    : weight_(AddProductParameter("weight", {out, in}, weight)),
      bias_(AddProductParameter("bias", {out}, Init::Constant(0))) {}

at::Tensor Linear::Forward(const at::Tensor& x) const { return at::linear(x, *weight_, IfAny(bias_)); }

Conv2d::Conv2d(int64_t in, int64_t out, const ConvOptions& options) : options_(options) {
  in /= options.groups;
  const Init usual = ByFanIn(in * options.kernel * options.kernel);
  const std::vector<int64_t> shape = {out, in, options.kernel, options.kernel};
  const Init weight = options.init.value_or(usual);
  weight_ = options.standardize ? AddParameter("weight", shape, weight) : AddProductParameter("weight", shape, weight);
  if (options.bias == Bias::kNo) return;
  const Init bias = options.init ? Init::Constant(0) : usual;
  bias_ = options.before_group_norm ? AddParameter("bias", {out}, bias) : AddProductParameter("bias", {out}, bias);
}

at::Tensor Conv2d::Forward(const at::Tensor& x) const { return Convolve(x, bias()); }

at::Tensor Conv2d::Convolve(const at::Tensor& x, const at::Tensor& bias) const {
  at::Tensor weight = *weight_;
  if (options_.standardize) weight = at::layer_norm(weight, weight.sizes().slice(1), {}, {}, kEpsilon);
  return dalle2::Convolve(x, weight, bias, options_.stride, (options_.kernel - options_.stride) / 2, options_.groups);
}

at::Tensor Conv2d::ForwardTokens(const at::Tensor& x) const { return at::linear(x, weight_->flatten(1), IfAny(bias_)); }

GroupNorm::GroupNorm(int64_t groups, int64_t channels, double epsilon)
    : groups_(groups),
      epsilon_(epsilon),
      weight_(AddParameter("weight", {channels}, Init::Constant(1))),
      bias_(AddParameter("bias", {channels}, Init::Constant(0))) {}

at::Tensor GroupNorm::Forward(const at::Tensor& x) const {
  return GroupNormalize(x, groups_, epsilon_, *weight_, *bias_);
}

at::Tensor GroupNorm::ForwardSilu(const at::Tensor& x, const at::Tensor& scale_shift) const {
  return GroupNormSilu(x, groups_, epsilon_, *weight_, *bias_, {.scale_shift = scale_shift});
}

at::Tensor GroupNorm::ConvolveAndForwardSilu(const Conv2d& conv, const at::Tensor& x, const at::Tensor& scale_shift,
                                             const at::Tensor& residual) const {
  if (FusesGroupNorm(x.device(), weight_->numel() / groups_))
    return GroupNormSilu(conv.ForwardWithoutBias(x), groups_, epsilon_, *weight_, *bias_,
                         {conv.bias(), scale_shift, residual});
  return GroupNormSilu(conv.Forward(x), groups_, epsilon_, *weight_, *bias_,
                       {.scale_shift = scale_shift, .residual = residual});
}

LayerNorm::LayerNorm(int64_t dim, double epsilon)
    : epsilon_(epsilon),
      weight_(AddParameter("weight", {dim}, Init::Constant(1))),
      bias_(AddParameter("bias", {dim}, Init::Constant(0))) {}

at::Tensor LayerNorm::Forward(const at::Tensor& x) const { return LayerNormalize(x, *weight_, *bias_, epsilon_); }

at::Tensor LayerNorm::AddScaledTo(const at::Tensor& residual, const at::Tensor& x, const at::Tensor& scale) const {
  if (!gpu::Uses(gpu::kLayerNorm, x)) return at::addcmul(residual, Forward(x).to(at::kFloat), scale);
  // The scale goes into the gain and the bias, so that the kernel's one pass does all.
  return LayerNormalize(x, *weight_ * scale.flatten(), *bias_ * scale.flatten(), epsilon_, residual);
}

GainNorm::GainNorm(std::vector<int64_t> shape, bool stable)
    : gain_(AddParameter("g", std::move(shape), Init::Constant(1))), stable_(stable) {}

at::Tensor GainNorm::Forward(const at::Tensor& x, const at::Tensor& residual) const {
  if (!stable_) return LayerNormalize(x, gain_->flatten(), {}, kEpsilon, residual);
  // In fp32, since the maximum may be near 0.
  const at::Tensor wide = x.to(at::kFloat);
  const at::Tensor maximum = wide.detach().amax(-1, /*keepdim=*/true);
  // Padding is all zeros, and must stay finite.
  return LayerNormalize(wide / maximum.masked_fill(maximum == 0, 1), gain_->flatten(), {}, kEpsilon, residual);
}

at::Tensor GainNorm::ForwardGated(const at::Tensor& x, const Rng& rng, double dropout) const {
  if (stable_) return rng.Dropout(Forward(Gated(x, Activation::kSilu)), dropout);
  return GatedLayerNormalize(x, gain_->flatten(), kEpsilon, rng, dropout);
}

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

at::Tensor AsRgb(const at::Tensor& pictures) {
  return pictures.size(1) == 4 ? 1 - (1 - pictures.slice(1, 0, 3)) * pictures.slice(1, 3)
                               : pictures.expand({-1, 3, -1, -1});
}

at::Tensor Cosine(const at::Tensor& a, const at::Tensor& b) { return (L2Normalize(a) * L2Normalize(b)).sum(-1); }

}  // namespace dalle2
