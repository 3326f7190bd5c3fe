#include "dalle2/kernels/attention.h"

#include "dalle2/kernels/gpu/random.h"
#include "dalle2/kernels/gpu/selection.h"
#include "dalle2/kernels/gpu/softmax.h"
#include "dalle2/kernels/softmax.h"

namespace dalle2 {
namespace {

at::Tensor Sdpa(const at::Tensor& q, const at::Tensor& k, const at::Tensor& v, double scale) {
  return at::scaled_dot_product_attention(q, k, v, {}, 0, /*is_causal=*/false, scale);
}

}  // namespace

at::Tensor Attention(const at::Tensor& q, const at::Tensor& k, const at::Tensor& v, double scale) {
  const int64_t heads = q.size(1);
  if (k.size(1) == heads) return Sdpa(q, k, v, scale);
  // A GPU's deterministic backward pass has one thread block for each sample and head, so it needs the heads.
  if (!q.is_cpu()) return Sdpa(q, k.expand({-1, heads, -1, -1}), v.expand({-1, heads, -1, -1}), scale);
  // On a CPU the query heads are simply more queries, and nothing is repeated.
  const at::Tensor queries = q.transpose(1, 2).flatten(1, 2).unsqueeze(1);
  return Sdpa(queries, k, v, scale).squeeze(1).unflatten(1, {-1, heads}).transpose(1, 2);
}

at::Tensor AttendWithBias(const at::Tensor& q, const at::Tensor& k, const at::Tensor& v, const at::Tensor& bias,
                          double scale, const Rng& rng, double dropout) {
  const int64_t heads = q.size(1);
  // LibTorch's fused attention has dropout too, but its mask would depend on how the batch is split over ranks.
  const bool drops = rng.drops() && dropout > 0;
  // With other head sizes it falls back to unfused operators in fp32.
  const bool aligned = q.size(3) % 8 == 0;
  if (!drops && aligned && gpu::Uses(gpu::kBiasedAttention, q)) {
    const auto for_heads = [&](const at::Tensor& x) { return x.unsqueeze(1).expand({-1, heads, -1, -1}); };
    return at::scaled_dot_product_attention(q, for_heads(k), for_heads(v), bias.contiguous().unsqueeze(0), 0,
                                            /*is_causal=*/false, scale);
  }
  // With one key head, the query heads are simply more queries.
  const auto product = [&](const at::Tensor& by_head, const at::Tensor& shared) {
    return at::matmul(by_head.flatten(1, 2), shared).unflatten(1, {heads, -1});
  };
  // Tensor cores want sides that are multiples of 8.
  const int64_t padding = -k.size(1) & 7;
  if (gpu::Uses(gpu::kSoftmax, q) && gpu::FitsSoftmax(k.size(1) + padding)) {
    const auto padded = [&](const at::Tensor& x) {
      return padding == 0 ? x : at::constant_pad_nd(x, {0, 0, 0, padding});
    };
    const gpu::DropoutMask mask = gpu::MaskOf({rng.key(), rng.first_sample()}, drops ? dropout : 0);
    return product(gpu::Softmax(product(q, padded(k).mT()), {scale, bias, mask}), padded(v));
  }
  const at::Tensor weights = (product(q * scale, k.mT()) + bias).softmax(3);
  return product(rng.Dropout(weights, dropout), v);
}

at::Tensor AttendWithFp32Logits(const at::Tensor& q, const at::Tensor& k, const at::Tensor& v, const at::Tensor& bias,
                                double scale, const Rng& rng, double dropout) {
  const int64_t heads = q.size(1);
  const at::Tensor products = at::matmul((q * scale).flatten(1, 2), k.mT()).unflatten(1, {heads, -1});
  const at::Tensor weights = rng.Dropout((products.to(at::kFloat) + bias).softmax(3), dropout);
  return at::matmul(weights.flatten(1, 2).to(v.scalar_type()), v).unflatten(1, {heads, -1});
}

at::Tensor AttendToProjected(const at::Tensor& x, const at::Tensor& keys, const at::Tensor& values, int64_t heads) {
  // A CPU's softmax over so few keys is vectorised across the tokens. A GPU's is fast only over the last dimension.
  if (x.is_cpu()) {
    const at::Tensor weights = at::bmm(keys, x.mT()).unflatten(1, {heads, -1}).softmax(2);
    return at::bmm(weights.flatten(1, 2).mT(), values);
  }
  const at::Tensor weights = Softmax(at::bmm(x, keys.mT()).unflatten(2, {heads, -1}), 3);
  return at::bmm(weights.flatten(2), values);
}

}  // namespace dalle2
