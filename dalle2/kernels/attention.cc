#include "dalle2/kernels/attention.h"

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

at::Tensor AttendToProjected(const at::Tensor& x, const at::Tensor& keys, const at::Tensor& values, int64_t heads) {
  // A CPU's softmax over so few keys is vectorised across the tokens. A GPU's is fast only over the last dimension.
  if (x.is_cpu()) {
    const at::Tensor weights = at::bmm(keys, x.mT()).unflatten(1, {heads, -1}).softmax(2);
    return at::bmm(weights.flatten(1, 2).mT(), values);
  }
  const at::Tensor weights = at::bmm(x, keys.mT()).unflatten(2, {heads, -1}).softmax(3);
  return at::bmm(weights.flatten(2), values);
}

}  // namespace dalle2
