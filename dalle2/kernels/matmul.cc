#include "dalle2/kernels/matmul.h"

#include "ATen/CPUFunctions.h"
#include "absl/base/no_destructor.h"
#include "dalle2/kernels/dispatch.h"
#include "dalle2/kernels/simd/threads.h"
#include "torch/library.h"

namespace dalle2 {
namespace {

// Multiplications that are worth a thread.
constexpr int64_t kLeastWork = 1 << 18;

void Run(const simd::Products& products, const simd::Product& product) {
  products.multiply(product, Scratch(simd::kProductScratch));
}

// A weight's gradient is small, and a sum over many rows.
void SplitDepth(const simd::Products& products, const simd::Product& whole, int64_t parts) {
  const at::Tensor others = at::empty({parts - 1, whole.m, whole.n});
  auto* sums = others.data_ptr<float>();
  InShares(parts, 1, [&](int64_t first, int64_t end) {
    for (int64_t i = first; i < end; ++i) {
      simd::Product part = whole;
      const int64_t k = whole.k * i / parts;
      part.k = whole.k * (i + 1) / parts - k;
      part.a.data += k * whole.a.column_stride;
      part.b.data += k * whole.b.row_stride;
      if (i > 0)
        std::tie(part.c, part.c_stride, part.adds) = std::tuple(sums + (i - 1) * whole.m * whole.n, whole.n, false);
      Run(products, part);
    }
  });
  for (int64_t row = 0; row < (parts - 1) * whole.m; ++row) {
    float* c = whole.c + row % whole.m * whole.c_stride;
    std::transform(c, c + whole.n, sums + row * whole.n, c, std::plus<>());
  }
}

// The threads form a grid over c whose cells are as square as can be, since each reads all of its rows and columns.
void Split(const simd::Products& products, const simd::Product& whole) {
  const int64_t threads = std::clamp<int64_t>(whole.m * whole.n * whole.k / kLeastWork, 1, ComputeThreads());
  if (threads > 1 && whole.m * whole.n <= 1 << 16 && whole.k >= 2 * threads * std::max(whole.m, whole.n))
    return SplitDepth(products, whole, threads);
  const auto edges = [&](int64_t down) {
    return whole.m / down + 2 * std::max(whole.n * down / threads, products.panel);
  };
  int64_t down = threads;
  for (int64_t other = 1; other < threads; ++other) {
    if (threads % other == 0 && whole.n >= products.panel * threads / other && edges(other) < edges(down)) down = other;
  }
  const auto cut = [](int64_t size, int64_t unit, int64_t index, int64_t parts) {
    return std::min(size, ((size + unit - 1) / unit * index + parts / 2) / parts * unit);
  };
  InShares(threads, 1, [&](int64_t first, int64_t end) {
    for (int64_t cell = first; cell < end; ++cell) {
      const int64_t row = cut(whole.m, 6, cell % down, down);
      const int64_t column = cut(whole.n, products.panel, cell / down, threads / down);
      simd::Product part = whole;
      part.m = cut(whole.m, 6, cell % down + 1, down) - row;
      part.n = cut(whole.n, products.panel, cell / down + 1, threads / down) - column;
      part.a.data += row * whole.a.row_stride;
      part.b.data += column * whole.b.column_stride;
      part.c += row * whole.c_stride + column;
      Run(products, part);
    }
  });
}

// With a few rows, packing b would cost more than the product. ATen also has the error messages.
bool Takes(const at::Tensor& a, const at::Tensor& b, int64_t dims) {
  return a.dim() == dims && b.dim() == dims && RoutinesFor(a) != nullptr && RoutinesFor(b) != nullptr &&
         a.size(-1) == b.size(-2) && (dims == 2 || a.size(0) == b.size(0)) && a.size(-2) >= 4 && b.size(-1) >= 4;
}

at::Tensor ResultFor(const at::Tensor& a, const at::Tensor& b) {
  at::DimVector shape(a.sizes());
  shape.back() = b.size(-1);
  return at::cpu::empty(shape, a.options());
}

template <int Dims>
at::Tensor Mm(const at::Tensor& a, const at::Tensor& b) {
  if (!Takes(a, b, Dims)) return Dims == 2 ? at::cpu::mm(a, b) : at::cpu::bmm(a, b);
  at::Tensor c = ResultFor(a, b);
  MultiplyInto(c, a, b, /*adds=*/false);
  return c;
}

template <int Dims>
at::Tensor Addmm(const at::Tensor& start, const at::Tensor& a, const at::Tensor& b, const at::Scalar& beta,
                 const at::Scalar& alpha) {
  if (!Takes(a, b, Dims) || RoutinesFor(start) == nullptr || !beta.equal(1) || !alpha.equal(1))
    return Dims == 2 ? at::cpu::addmm(start, a, b, beta, alpha) : at::cpu::baddbmm(start, a, b, beta, alpha);
  at::Tensor c = ResultFor(a, b).copy_(start);
  MultiplyInto(c, a, b, /*adds=*/true);
  return c;
}

at::Tensor& BaddbmmInPlace(at::Tensor& c, const at::Tensor& a, const at::Tensor& b, const at::Scalar& beta,
                           const at::Scalar& alpha) {
  if (!Takes(a, b, 3) || RoutinesFor(c) == nullptr || !c.is_contiguous() ||
      c.sizes() != at::IntArrayRef({a.size(0), a.size(1), b.size(2)}) || !beta.equal(1) || !alpha.equal(1))
    return at::cpu::baddbmm_(c, a, b, beta, alpha);
  MultiplyInto(c, a, b, /*adds=*/true);
  return c;
}

torch::Library RegisterKernels() {
  // LibTorch warns of each kernel that is replaced.
  struct : c10::WarningHandler {
    void process(const c10::Warning& /*warning*/) override {}
  } silence;
  const c10::WarningUtils::WarningHandlerGuard guard(&silence);
  torch::Library library = MAKE_TORCH_LIBRARY_IMPL(aten, CPU);
  library.impl("mm", Mm<2>);
  library.impl("bmm", Mm<3>);
  library.impl("addmm", Addmm<2>);
  library.impl("baddbmm", Addmm<3>);
  library.impl("baddbmm_", BaddbmmInPlace);
  return library;
}

}  // namespace

void ReplaceMklMatmul() {
  if (__builtin_cpu_is("intel")) return;
  // The kernels stay registered for as long as this object lives.
  static const absl::NoDestructor<torch::Library> library(RegisterKernels());
}

void MultiplyInto(const at::Tensor& c, const at::Tensor& a, const at::Tensor& b, bool adds) {
  const simd::Products& products = CurrentRoutines().products;
  const auto matrix = [](const at::Tensor& x) {
    return simd::Matrix{static_cast<const float*>(x.const_data_ptr()), x.stride(-2), x.stride(-1)};
  };
  const simd::Product whole = {a.size(-2), b.size(-1),          a.size(-1),   matrix(a),
                               matrix(b),  c.data_ptr<float>(), c.stride(-2), adds};
  const auto one = [&](int64_t index) {
    simd::Product product = whole;
    product.a.data += index * a.stride(0);
    product.b.data += index * b.stride(0);
    product.c += index * c.stride(0);
    return product;
  };
  const int64_t count = a.dim() == 2 ? 1 : a.size(0);
  const int64_t even = count / ComputeThreads() * ComputeThreads();
  InShares(even, kLeastWork / (whole.m * whole.n * whole.k), [&](int64_t first, int64_t end) {
    for (int64_t i = first; i < end; ++i) Run(products, one(i));
  });
  for (int64_t i = even; i < count; ++i) Split(products, one(i));
}

}  // namespace dalle2
