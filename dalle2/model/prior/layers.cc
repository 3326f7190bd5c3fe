#include "dalle2/model/prior/layers.h"

#include <cmath>

#include "dalle2/kernels/attention.h"

namespace dalle2 {
namespace {

// Distances below 16 have a bucket each, and the other 16 buckets reach to 128 in equal ratios.
int64_t Bucket(int64_t distance) {
  if (distance < 16) return std::max<int64_t>(distance, 0);
  return std::min<int64_t>(16 + static_cast<int64_t>(16 * std::log(static_cast<double>(distance) / 16) / std::log(8.0)),
                           31);
}

bool AllNormsAreStable(const PriorNetworkConfig& config) { return config.stable_norms() == PriorNetworkConfig::all; }

AttentionOptions OptionsOf(const PriorNetworkConfig& config) {
  return {.heads = config.heads(),
          .head_dim = config.dim_head(),
          .cosine = config.cosine_sim(),
          .scale = config.cosine_sim() ? 16 : 1 / std::sqrt(config.dim_head()),
          .stable_norms = AllNormsAreStable(config)};
}

}  // namespace

at::Tensor CausalBias::Forward(int64_t tokens) const {
  const at::Tensor buckets = at::empty({tokens, tokens + 1}, at::kLong);
  auto bucket = buckets.accessor<int64_t, 2>();
  for (int64_t query = 0; query < tokens; ++query) {
    for (int64_t key = 0; key <= tokens; ++key) bucket[query][key] = Bucket(query - key);
  }
  const at::Tensor later = at::ones({tokens, tokens + 1}, table_->options().dtype(at::kBool)).triu(2);
  const at::Tensor table = scale_ == 1 ? *table_ : *table_ * scale_;
  return at::embedding(table, ToDevice(buckets, table_->device())).permute({2, 0, 1}).masked_fill(later, -INFINITY);
}

CausalAttention::CausalAttention(const PriorNetworkConfig& config)
    : NullKeyAttention(config.dim(), config.dim(), 1, OptionsOf(config)),
      rotary_(config.rotary_emb()),
      wide_bias_(config.position_bias_scale() > 1),
      dropout_(config.attn_dropout()) {
  // The self-condition and the query are two more tokens at most, and with as_query the noised embedding comes twice.
  const int64_t tokens = int64_t{config.max_text_len()} + config.num_text_embeds() + config.num_time_embeds() +
                         config.num_image_embeds() + 2 + (QueriesBySelfCond(config) ? config.num_image_embeds() : 0);
  const int64_t turned = std::min<int64_t>(32, config.dim_head());
  const at::Tensor frequency = at::pow(10000.0, at::arange(0, turned, 2, at::kFloat) / -turned);
  const at::Tensor angle = at::arange(tokens, at::kFloat).unsqueeze(1) * frequency;
  cos_ = Constant(angle.cos());
  sin_ = Constant(angle.sin());
}

// Turns neighbouring pairs of [..., tokens, head_dim], whose first token has position `first`.
at::Tensor CausalAttention::Rotate(const at::Tensor& x, int64_t first) const {
  if (!rotary_) return x;
  const auto rows = [&](const Constant& table) { return table.On(x.device()).narrow(0, first, x.size(-2)); };
  return dalle2::Rotate(x, rows(cos_), rows(sin_));
}

// `normed` is the norm of `x`, and starts at position `first`. Keys and values are [batch, 1 + tokens, head_dim].
at::Tensor CausalAttention::Attend(const at::Tensor& x, const at::Tensor& normed, int64_t first, const at::Tensor& keys,
                                   const at::Tensor& values, const LogitBias& bias, const Rng& rng) const {
  const at::Tensor q = Unit(Rotate(SplitHeads(to_q_->Forward(normed), options_.heads), first));
  const at::Tensor own_bias = bias.by_distance.narrow(1, first, normed.size(1)).narrow(2, 0, keys.size(1));
  const at::Tensor masked = bias.mask.defined() ? own_bias + bias.mask : own_bias;
  const at::Tensor out = wide_bias_ || bias.mask.defined()
                             ? AttendWithFp32Logits(q, keys, values, masked, options_.scale, rng, dropout_)
                             : AttendWithBias(q, keys, values, own_bias, options_.scale, rng, dropout_);
  return out_norm_->Forward(to_out_->Forward(MergeHeads(out)), x);
}

Tokens CausalAttention::Forward(const Tokens& x, const LogitBias& bias, bool last_only, const Rng& rng) const {
  at::Tensor keys = Unit((*null_kv_)[0]).view({1, 1, -1});
  at::Tensor values = (*null_kv_)[1].view({1, 1, -1});
  const auto extend = [&](const at::Tensor& normed) {
    const Tensors kv = to_kv_->Forward(normed).chunk(2, 2);
    const auto after = [&](const at::Tensor& earlier, const at::Tensor& more) {
      return at::cat({earlier.to(more.scalar_type()).expand({normed.size(0), -1, -1}), more}, 1);
    };
    keys = after(keys, Unit(Rotate(kv[0], keys.size(1) - 1)));
    values = after(values, kv[1]);
  };
  Tokens out = x;
  if (x.prefix.size(1) > 0) {
    const at::Tensor normed = norm_->Forward(x.prefix);
    extend(normed);
    if (!last_only) out.prefix = Attend(x.prefix, normed, 0, keys, values, bias, rng);
  }
  const at::Tensor normed = norm_->Forward(x.own);
  extend(normed);
  const int64_t skipped = last_only ? normed.size(1) - 1 : 0;
  const auto wanted = [&](const at::Tensor& tokens) { return last_only ? tokens.slice(1, skipped) : tokens; };
  out.own = Attend(wanted(x.own), wanted(normed), x.prefix.size(1) + skipped, keys, values, bias, rng);
  return out;
}

GatedFeedForward::GatedFeedForward(const PriorNetworkConfig& config)
    : dropout_(config.ff_dropout()),
      norm_(Add<GainNorm>("0", config.dim(), AllNormsAreStable(config))),
      in_(Add<Linear>("1", config.dim(), int64_t{2} * config.ff_mult() * config.dim(), Bias::kNo)),
      gate_norm_(config.normformer()
                     ? Add<GainNorm>("3", int64_t{config.ff_mult()} * config.dim(), AllNormsAreStable(config))
                     : nullptr),
      out_(Add<Linear>("5", int64_t{config.ff_mult()} * config.dim(), config.dim(), Bias::kNo)) {}

at::Tensor GatedFeedForward::Forward(const at::Tensor& x, const Rng& rng) const {
  const at::Tensor halves = in_->Forward(norm_->Forward(x));
  if (gate_norm_ != nullptr) return out_->Forward(gate_norm_->ForwardGated(halves, rng, dropout_));
  return out_->Forward(rng.Dropout(Gated(halves, Activation::kSilu), dropout_));
}

Tokens PriorLayer::Forward(const Tokens& x, const LogitBias& bias, bool last_only, const Rng& rng) const {
  const Tokens attended = attention_->Forward(x, bias, last_only, rng.Fork("attention"));
  const auto finish = [&](const at::Tensor& tokens) {
    return tokens + feed_forward_->Forward(tokens, rng.Fork("feed_forward"));
  };
  const bool prefix_goes_on = x.prefix.size(1) > 0 && !last_only;
  return {prefix_goes_on ? finish(attended.prefix) : x.prefix, finish(attended.own)};
}

}  // namespace dalle2
