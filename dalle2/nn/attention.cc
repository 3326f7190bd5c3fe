#include "dalle2/nn/attention.h"

#include <cmath>

namespace dalle2 {
namespace {

// `kv` is [batch, tokens, 2 * heads * head_dim], keys first. `null_kv` is [2, head_dim].
at::Tensor AttendWithNull(at::Tensor q, const at::Tensor& kv, const at::Tensor& null_kv,
                          const AttentionOptions& options) {
  const int64_t heads = q.size(1);
  const auto with_null = [&](int64_t which) {
    const at::Tensor null = null_kv[which].to(kv.scalar_type()).expand({kv.size(0), heads, 1, -1});
    return at::cat({null, SplitHeads(kv.chunk(2, 2)[which], heads)}, 2);
  };
  at::Tensor k = with_null(0);
  if (options.cosine) {
    q = L2Normalize(q);
    k = L2Normalize(k);
  }
  return at::scaled_dot_product_attention(q, k, with_null(1), {}, 0, /*is_causal=*/false, options.scale);
}

}  // namespace

NullKeyAttention::NullKeyAttention(int64_t dim, int64_t context_dim, int64_t key_heads, const AttentionOptions& options)
    : options_(options),
      null_kv_(AddParameter("null_kv", {2, options.head_dim}, Init::Normal())),
      norm_(Add<GainNorm>("norm", dim)),
      to_q_(Add<Linear>("to_q", dim, options.heads * options.head_dim, Bias::kNo)),
      to_kv_(Add<Linear>("to_kv", context_dim, 2 * key_heads * options.head_dim, Bias::kNo)),
      to_out_(Add<Linear>("to_out.0", options.heads * options.head_dim, dim, Bias::kNo)),
      out_norm_(Add<GainNorm>("to_out.1", dim)) {}

at::Tensor SelfAttention::Forward(const at::Tensor& x) const {
  const at::Tensor normed = norm_->Forward(x);
  // With one key head, the query heads are simply more queries: nothing is repeated or transposed.
  const at::Tensor q = to_q_->Forward(normed).view({x.size(0), 1, -1, options_.head_dim});
  const at::Tensor out = AttendWithNull(q, to_kv_->Forward(normed), *null_kv_, options_);
  return out_norm_->Forward(to_out_->Forward(out.reshape({x.size(0), x.size(1), -1})));
}

at::Tensor CrossAttention::Forward(const at::Tensor& x, const at::Tensor& context) const {
  const at::Tensor q = SplitHeads(to_q_->Forward(norm_->Forward(x)), options_.heads);
  const at::Tensor out = AttendWithNull(q, to_kv_->Forward(context), *null_kv_, options_);
  return out_norm_->Forward(to_out_->Forward(MergeHeads(out)));
}

LinearAttention::LinearAttention(int64_t dim, int64_t heads, int64_t head_dim)
    : heads_(heads),
      norm_(Add<GainNorm>("norm", std::vector<int64_t>{1, dim, 1, 1})),
      to_qkv_(Add<Conv2d>("to_qkv", dim, 3 * heads * head_dim, ConvOptions{.bias = Bias::kNo})),
      to_out_(Add<Conv2d>("to_out.0", heads * head_dim, dim, ConvOptions{.bias = Bias::kNo})),
      out_norm_(Add<GainNorm>("to_out.1", std::vector<int64_t>{1, dim, 1, 1})) {}

at::Tensor LinearAttention::Forward(const at::Tensor& x) const {
  const Tensors qkv = to_qkv_->ForwardTokens(norm_->Forward(x)).chunk(3, 2);
  const at::Tensor q = SplitHeads(qkv[0], heads_).softmax(3);
  const at::Tensor k = SplitHeads(qkv[1].softmax(1), heads_);
  const at::Tensor v = L2Normalize(SplitHeads(qkv[2], heads_));
  // The original divides Q by sqrt(head_dim), and K and V by sqrt(tokens) each. The context is the smallest operand.
  const double scale = 1 / (std::sqrt(static_cast<double>(q.size(3))) * static_cast<double>(x.size(1)));
  const at::Tensor context = at::matmul(k.transpose(2, 3), v) * scale;  // [batch, heads, head_dim, head_dim]
  return out_norm_->Forward(to_out_->ForwardTokens(at::gelu(MergeHeads(at::matmul(q, context)))));
}

}  // namespace dalle2
