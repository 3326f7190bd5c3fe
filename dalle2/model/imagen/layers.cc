#include "dalle2/model/imagen/layers.h"

#include <cmath>

#include "absl/strings/str_cat.h"

namespace dalle2 {
namespace {

std::vector<int64_t> MapGain(int64_t dim) { return {dim, 1, 1}; }

}  // namespace

NormActConv::NormActConv(int64_t in, int64_t out)
    : gain_(AddParameter("norm.gamma", MapGain(in), Init::Constant(1))),
      project_(Add<Conv2d>("project", in, out, ConvOptions{.kernel = 3})) {}

at::Tensor NormActConv::Forward(const at::Tensor& x, const at::Tensor& scale_shift) const {
  return project_->Forward(ToMap(UnitNormSilu(ToTokens(x), *gain_, scale_shift), x));
}

ImagenResnet::ImagenResnet(int64_t in, int64_t out, int64_t time_dim, const Options& options)
    : linear_(options.linear),
      time_mlp_(Add<Linear>("time_mlp.1", time_dim, 2 * out)),
      block1_(Add<NormActConv>("block1", in, out)),
      block2_(Add<NormActConv>("block2", out, out)) {
  if (options.context_dim > 0) {
    AttentionOptions attention = ImagenAttention(options.heads, options.head_dim);
    attention.learned_lengths = !options.linear;
    cross_attention_ = Add<CrossAttention>("cross_attn", out, options.context_dim, attention);
  }
  if (in != out) shortcut_ = Add<Conv2d>("res_conv", in, out);
  if (!options.gated) return;
  const int64_t hidden = std::max<int64_t>(3, out / 2);
  pool_ = Add<Conv2d>("gca.to_k", out, 1);
  squeeze_ = Add<Conv2d>("gca.net.0", out, hidden);
  excite_ = Add<Conv2d>("gca.net.2", hidden, out);
}

at::Tensor ImagenResnet::Gate(const at::Tensor& h) const {
  const at::Tensor tokens = ToTokens(h);
  const at::Tensor summary = at::matmul(Softmax(pool_->ForwardTokens(tokens).mT(), 2), tokens);
  return excite_->ForwardTokens(at::silu(squeeze_->ForwardTokens(summary))).sigmoid().view({h.size(0), -1, 1, 1});
}

at::Tensor ImagenResnet::Forward(const at::Tensor& x, const at::Tensor& time, const at::Tensor& context) const {
  at::Tensor h = block1_->Forward(x);
  if (cross_attention_ != nullptr) {
    h = ToMap(linear_ ? cross_attention_->ForwardLinear(ToTokens(h), context)
                      : cross_attention_->Forward(ToTokens(h), context),
              h);
  }
  h = block2_->Forward(h, time_mlp_->Forward(at::silu(time)));
  if (pool_ != nullptr) h = h * Gate(h);
  return h + (shortcut_ == nullptr ? x : shortcut_->Forward(x));
}

FeedForward::FeedForward(int64_t dim, double mult, bool as_map) {
  const auto hidden = static_cast<int64_t>(static_cast<double>(dim) * mult);
  for (const auto& [index, in, out] : {std::tuple{0, dim, hidden}, {3, hidden, dim}}) {
    norms_.push_back(Add<GainNorm>(absl::StrCat(index), as_map ? MapGain(in) : std::vector{in}));
    weights_.push_back(AddProductParameter(absl::StrCat(index + 1, ".weight"),
                                           as_map ? std::vector<int64_t>{out, in, 1, 1} : std::vector{out, in},
                                           ByFanIn(in)));
  }
}

at::Tensor FeedForward::Forward(const at::Tensor& x) const {
  const auto half = [&](int which, const at::Tensor& in) {
    return at::linear(norms_[which]->Forward(in), weights_[which]->flatten(1));
  };
  return half(1, at::gelu(half(0, x)));
}

ConvLinearAttention::ConvLinearAttention(int64_t dim, int64_t heads, int64_t head_dim, int64_t context_dim)
    : heads_(heads),
      norm_(Add<GainNorm>("norm", MapGain(dim))),
      context_norm_(Add<LayerNorm>("to_context.0", context_dim)),
      to_context_(Add<Linear>("to_context.1", context_dim, 2 * heads * head_dim, Bias::kNo)),
      to_out_(Add<Conv2d>("to_out.0", heads * head_dim, dim, ConvOptions{.bias = Bias::kNo})),
      out_norm_(Add<GainNorm>("to_out.1", MapGain(dim))) {
  const int64_t inner = heads * head_dim;
  for (const std::string name : {"to_q", "to_k", "to_v"}) {
    const auto* mix = Add<Conv2d>(name + ".1", dim, inner, ConvOptions{.bias = Bias::kNo});
    qkv_.emplace_back(
        mix, Add<Conv2d>(name + ".2", inner, inner, ConvOptions{.kernel = 3, .bias = Bias::kNo, .groups = inner}));
  }
}

at::Tensor ConvLinearAttention::Forward(const at::Tensor& map, const at::Tensor& context, const Rng& rng) const {
  constexpr double kDropout = 0.05;
  const at::Tensor normed = norm_->Forward(ToTokens(map));
  Tensors qkv;
  for (const auto& [mix, spread] : qkv_)
    qkv.push_back(
        ToTokens(spread->Forward(ToMap(mix->ForwardTokens(rng.Fork(std::ssize(qkv)).Dropout(normed, kDropout)), map))));
  const Tensors more = to_context_->Forward(context_norm_->Forward(context)).chunk(2, 2);
  const at::Tensor q = Softmax(SplitHeads(qkv[0], heads_), 3);
  const at::Tensor k = SplitHeads(Softmax(at::cat({qkv[1], more[0]}, 1), 1), heads_);
  const at::Tensor summary =
      at::matmul(k.mT(), SplitHeads(at::cat({qkv[2], more[1]}, 1), heads_)) / std::sqrt(static_cast<double>(q.size(3)));
  return out_norm_->Forward(to_out_->ForwardTokens(at::silu(MergeHeads(at::matmul(q, summary)))), ToTokens(map));
}

TransformerLayer::TransformerLayer(int64_t dim, const AttentionOptions& options, bool linear, double ff_mult,
                                   int64_t context_dim)
    : feed_forward_(Add<FeedForward>("1", dim, ff_mult, linear)) {
  if (linear) {
    linear_ = Add<ConvLinearAttention>("0", dim, options.heads, options.head_dim, context_dim);
  } else {
    attention_ = Add<SelfAttention>("0", dim, options, context_dim);
  }
}

at::Tensor TransformerLayer::Forward(const at::Tensor& map, const at::Tensor& context, const Rng& rng) const {
  const at::Tensor x =
      linear_ == nullptr ? attention_->Forward(ToTokens(map), context) : linear_->Forward(map, context, rng);
  return ToMap(x + feed_forward_->Forward(x), map);
}

}  // namespace dalle2
