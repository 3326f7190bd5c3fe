#include "dalle2/metrics/statistics.h"

#include <cmath>

#include "dalle2/base/rng.h"

namespace dalle2 {
namespace {

// F, with the covariance as F^T F, and no more rows than columns.
at::Tensor CovarianceFactor(const at::Tensor& rows) {
  const at::Tensor centred = (rows - rows.mean(0)) / std::sqrt(static_cast<double>(rows.size(0) - 1));
  return rows.size(0) > rows.size(1) ? std::get<1>(at::linalg_qr(centred, "r")) : centred;
}

at::Tensor Order(int64_t count, uint64_t seed) { return Rng(seed).Uniform({count})[0].argsort(/*stable=*/true); }

}  // namespace

// The trace of the root of A^T A B^T B is the sum of the singular values of A B^T. That holds at any rank.
double FrechetDistance(const at::Tensor& real, const at::Tensor& drawn) {
  const at::Tensor x = real.to(at::kDouble);
  const at::Tensor y = drawn.to(at::kDouble);
  const at::Tensor a = CovarianceFactor(x);
  const at::Tensor b = CovarianceFactor(y);
  const at::Tensor shared = at::linalg_svdvals(at::mm(a, b.t())).sum();
  return ((x.mean(0) - y.mean(0)).square().sum() + a.square().sum() + b.square().sum() - 2 * shared).item<double>();
}

Estimate KernelDistance(const at::Tensor& real, const at::Tensor& drawn, const EvaluateConfig::Kid& config) {
  const int64_t size = std::min({int64_t{config.subset_size()}, real.size(0), drawn.size(0)});
  const double gamma = config.has_gamma() ? config.gamma() : 1 / static_cast<double>(real.size(1));
  const auto kernel = [&](const at::Tensor& a, const at::Tensor& b) {
    return (at::mm(a, b.t()) * gamma + config.coef()).pow(config.degree());
  };
  const auto within = [&](const at::Tensor& rows) {
    return kernel(rows, rows).fill_diagonal_(0).sum() / (size * (size - 1));
  };
  const auto subset = [&](const at::Tensor& rows, uint64_t seed) {
    return rows.index_select(0, Order(rows.size(0), seed).slice(0, 0, size)).to(at::kDouble);
  };
  const uint64_t subsets = size == real.size(0) && size == drawn.size(0) ? 1 : config.subsets();
  Tensors values;
  for (uint64_t i = 0; i < subsets; ++i) {
    const at::Tensor x = subset(real, 2 * i);
    const at::Tensor y = subset(drawn, 2 * i + 1);
    values.push_back(within(x) + within(y) - 2 * kernel(x, y).mean());
  }
  const at::Tensor all = at::stack(values);
  return {all.mean().item<double>(), all.std(/*unbiased=*/false).item<double>()};
}

Estimate InceptionScore(const at::Tensor& logits, int64_t splits) {
  Tensors scores;
  for (const at::Tensor& p : logits.to(at::kDouble).softmax(1).chunk(splits))
    scores.push_back((p.xlogy(p) - p.xlogy(p.mean(0))).sum(1).mean().exp());
  const at::Tensor all = at::stack(scores);
  return {all.mean().item<double>(), scores.size() > 1 ? all.std().item<double>() : 0};
}

at::Tensor Shuffled(const at::Tensor& rows, uint64_t seed) { return rows.index_select(0, Order(rows.size(0), seed)); }

}  // namespace dalle2
