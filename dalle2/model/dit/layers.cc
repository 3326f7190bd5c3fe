#include "dalle2/model/dit/layers.h"

#include <cmath>

#include "dalle2/kernels/dense_attention.h"
#include "dalle2/kernels/gelu.h"
#include "dalle2/kernels/modulation.h"

namespace dalle2 {

Init Xavier(int64_t in, int64_t out) { return Init::Uniform(std::sqrt(6 / static_cast<double>(in + out))); }

GeluLayer::GeluLayer(int64_t in, int64_t out, Init weight)
    : weight_(AddProductParameter("weight", {out, in}, weight)),
      bias_(AddProductParameter("bias", {out}, Init::Constant(0))) {}

at::Tensor GeluLayer::Forward(const at::Tensor& x) const { return LinearGelu(x, *weight_, *bias_); }

DitAttention::DitAttention(const DitTransformerConfig& config, Init out_weight)
    : heads_(config.num_attention_heads()),
      to_out_(Add<Linear>("to_out.0", WidthOf(config), WidthOf(config), out_weight)) {
  const int64_t dim = WidthOf(config);
  for (const std::string name : {"to_q", "to_k", "to_v"}) {
    weights_.push_back(AddProductParameter(name + ".weight", {dim, dim}, Xavier(dim, 3 * dim)));
    if (config.attention_bias()) biases_.push_back(AddProductParameter(name + ".bias", {dim}, Init::Constant(0)));
  }
}

at::Tensor DitAttention::Project(const at::Tensor& x, Projection first, Projection last) const {
  const auto joined = [&](const std::vector<const at::Tensor*>& all) {
    Tensors parts;
    for (int i = first; i <= last; ++i) parts.push_back(*all[i]);
    return first == last ? parts[0] : at::cat(parts);
  };
  const at::Tensor all = at::linear(x, joined(weights_), biases_.empty() ? at::Tensor() : joined(biases_));
  return all.unflatten(2, {last - first + 1, heads_, -1});
}

at::Tensor DitAttention::Forward(const at::Tensor& x) const {
  return to_out_->Forward(DenseAttention({Project(x, kQuery, kValue)}, {}).flatten(2));
}

at::Tensor DitAttention::Forward(const at::Tensor& x, const at::Tensor& context, const at::Tensor& context_bias) const {
  const Tensors projections = {Project(x, kQuery, kQuery), Project(context, kKey, kValue)};
  return to_out_->Forward(DenseAttention(projections, context_bias).flatten(2));
}

DitLayer::DitLayer(const DitTransformerConfig& config) : epsilon_(config.norm_eps()) {
  const int64_t dim = WidthOf(config);
  table_ = AddParameter("scale_shift_table", {6, dim}, Init::Normal(1 / std::sqrt(static_cast<double>(dim))));
  self_attention_ = Add<DitAttention>("attn1", config, Xavier(dim, dim));
  cross_attention_ = Add<DitAttention>("attn2", config, Init::Constant(0));
  mlp_in_ = Add<GeluLayer>("ff.net.0.proj", dim, 4 * dim, Xavier(dim, 4 * dim));
  mlp_out_ = Add<Linear>("ff.net.2", 4 * dim, dim, Xavier(4 * dim, dim));
}

at::Tensor DitLayer::Forward(at::Tensor x, const at::Tensor& modulation, const at::Tensor& context,
                             const at::Tensor& context_bias) const {
  enum Row { kAttentionShift, kAttentionScale, kAttentionGate, kMlpShift, kMlpScale, kMlpGate };
  const Tensors rows = (modulation + *table_).unbind(1);
  at::Tensor h = ModulatedLayerNorm(x, at::cat({rows[kAttentionScale], rows[kAttentionShift]}, 1), epsilon_);
  x = AddGated(x, self_attention_->Forward(h), rows[kAttentionGate]);
  x = x + cross_attention_->Forward(x, context, context_bias);
  h = ModulatedLayerNorm(x, at::cat({rows[kMlpScale], rows[kMlpShift]}, 1), epsilon_);
  return AddGated(x, mlp_out_->Forward(mlp_in_->Forward(h)), rows[kMlpGate]);
}

}  // namespace dalle2
