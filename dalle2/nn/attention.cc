#include "dalle2/nn/attention.h"

#include <cmath>

#include "dalle2/kernels/attention.h"
#include "dalle2/kernels/dispatch.h"

namespace dalle2 {

AttentionCore::AttentionCore(const AttentionOptions& options) : options_(options) {
  if (!options.learned_lengths) return;
  q_scale_ = AddParameter("q_scale", {options.head_dim}, Init::Constant(1));
  k_scale_ = AddParameter("k_scale", {options.head_dim}, Init::Constant(1));
}

at::Tensor AttentionCore::Attend(at::Tensor q, at::Tensor k, const at::Tensor& v) const {
  if (options_.cosine) {
    // Token by token, as the projection left them, so that the kernel needs no copy.
    q = L2Normalize(q.transpose(1, 2)).transpose(1, 2);
    k = L2Normalize(k);
  }
  if (options_.learned_lengths) k = k * (*q_scale_ * *k_scale_).to(k.scalar_type());
  return Attention(q, k, v, options_.scale);
}

NullKeyAttention::NullKeyAttention(int64_t dim, int64_t context_dim, int64_t key_heads, const AttentionOptions& options)
    : AttentionCore(options),
      null_kv_(AddParameter("null_kv", {2, options.head_dim}, Init::Normal())),
      norm_(Add<GainNorm>("norm", dim, options.stable_norms)),
      to_q_(Add<Linear>("to_q", dim, options.heads * options.head_dim, Bias::kNo)),
      to_kv_(Add<Linear>("to_kv", context_dim, 2 * key_heads * options.head_dim, Bias::kNo)),
      to_out_(Add<Linear>("to_out.0", options.heads * options.head_dim, dim, Bias::kNo)),
      out_norm_(Add<GainNorm>("to_out.1", dim, options.stable_norms)) {}

Tensors NullKeyAttention::WithNull(const at::Tensor& kv, int64_t heads) const {
  Tensors both = kv.chunk(2, 2);
  for (const int which : {0, 1}) {
    const at::Tensor null = (*null_kv_)[which].to(kv.scalar_type()).expand({kv.size(0), heads, 1, -1});
    both[which] = at::cat({null, SplitHeads(both[which], heads)}, 2);
  }
  return both;
}

SelfAttention::SelfAttention(int64_t dim, const AttentionOptions& options, int64_t context_dim)
    : NullKeyAttention(dim, dim, 1, options) {
  if (context_dim == 0) return;
  context_norm_ = Add<LayerNorm>("to_context.0", context_dim);
  to_context_ = Add<Linear>("to_context.1", context_dim, 2 * options.head_dim);
}

at::Tensor SelfAttention::Forward(const at::Tensor& x, const at::Tensor& context) const {
  const at::Tensor normed = norm_->Forward(x);
  const at::Tensor q = SplitHeads(to_q_->Forward(normed), options_.heads);
  at::Tensor joined = to_kv_->Forward(normed);
  if (to_context_ != nullptr) joined = at::cat({joined, to_context_->Forward(context_norm_->Forward(context))}, 1);
  const Tensors kv = WithNull(joined, 1);
  return out_norm_->Forward(to_out_->Forward(MergeHeads(Attend(q, kv[0], kv[1]))), x);
}

// (x Wq) k = x (Wq k), and likewise for the output. With few keys, it is they that are projected, and not the queries.
at::Tensor CrossAttention::AttendToFew(const at::Tensor& normed, const at::Tensor& k, const at::Tensor& v) const {
  const auto projected = [&](const at::Tensor& few, const at::Tensor& weight) {  // To [batch, heads * keys, dim].
    return at::bmm(few.transpose(0, 1).flatten(1, 2), weight)
        .unflatten(1, {few.size(0), -1})
        .transpose(0, 1)
        .flatten(1, 2);
  };
  const at::Tensor keys = projected(k * options_.scale, to_q_->weight().unflatten(0, {options_.heads, -1}));
  const at::Tensor values = projected(v, to_out_->weight().t().unflatten(0, {options_.heads, -1}));
  return AttendToProjected(normed, keys, values, options_.heads);
}

at::Tensor CrossAttention::Forward(const at::Tensor& x, const at::Tensor& context) const {
  const at::Tensor normed = norm_->Forward(x);
  const Tensors kv = WithNull(to_kv_->Forward(context), options_.heads);
  if (!options_.cosine && !WantsPlainForms() &&
      2 * kv[0].size(2) * (x.size(1) + options_.head_dim) < x.size(1) * options_.head_dim)
    return out_norm_->Forward(AttendToFew(normed, kv[0], kv[1]), x);
  const at::Tensor q = SplitHeads(to_q_->Forward(normed), options_.heads);
  return out_norm_->Forward(to_out_->Forward(MergeHeads(Attend(q, kv[0], kv[1]))), x);
}

at::Tensor CrossAttention::ForwardLinear(const at::Tensor& x, const at::Tensor& context) const {
  const at::Tensor q = Softmax(SplitHeads(to_q_->Forward(norm_->Forward(x)), options_.heads), 3);
  const Tensors kv = WithNull(to_kv_->Forward(context), options_.heads);
  const at::Tensor summary = at::matmul(Softmax(kv[0], 2).transpose(2, 3), kv[1]) * options_.scale;
  return out_norm_->Forward(to_out_->Forward(MergeHeads(at::matmul(q, summary))), x);
}

LinearAttention::LinearAttention(int64_t dim, const LinearAttentionOptions& options)
    : options_(options),
      norm_(Add<GainNorm>("norm", std::vector<int64_t>{1, dim, 1, 1}, options.stable_norms)),
      to_qkv_(Add<Conv2d>("to_qkv", dim, 3 * options.heads * options.head_dim, ConvOptions{.bias = Bias::kNo})),
      to_out_(Add<Conv2d>("to_out.0", options.heads * options.head_dim, dim, ConvOptions{.bias = Bias::kNo})),
      out_norm_(Add<GainNorm>("to_out.1", std::vector<int64_t>{1, dim, 1, 1}, options.stable_norms)) {}

at::Tensor LinearAttention::Forward(const at::Tensor& x) const {
  const Tensors qkv = to_qkv_->ForwardTokens(norm_->Forward(x)).chunk(3, 2);
  const at::Tensor q = Softmax(SplitHeads(qkv[0], options_.heads), 3);
  const at::Tensor k = SplitHeads(Softmax(qkv[1], 1), options_.heads);
  at::Tensor v = SplitHeads(qkv[2], options_.heads);
  if (options_.unit_values) v = L2Normalize(v);
  // The original divides Q by sqrt(head_dim), and K and V by sqrt(tokens) each. The context is the smallest operand.
  const double tokens = options_.divide_values ? static_cast<double>(x.size(1)) : 1;
  const double scale = 1 / (std::sqrt(static_cast<double>(q.size(3))) * tokens);
  const at::Tensor context = at::matmul(k.transpose(2, 3), v) * scale;  // [batch, heads, head_dim, head_dim]
  return out_norm_->Forward(to_out_->ForwardTokens(at::gelu(MergeHeads(at::matmul(q, context)))), x);
}

}  // namespace dalle2
