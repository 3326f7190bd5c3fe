// Times our fp32 matrix multiplication against MKL's, oneDNN's and BLIS's, in alternating rounds on one thread.
// tools/benchmark_matmul installs the last two libraries, and passes their folder as the only argument.

#include <dlfcn.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <functional>
#include <iostream>

#include "absl/strings/str_format.h"
#include "dalle2/base/logging.h"
#include "dalle2/kernels/matmul.h"

namespace dalle2 {
namespace {

using Clock = std::chrono::steady_clock;
// Computes c = a b.
using Matmul = std::function<void(at::Tensor& c, const at::Tensor& a, const at::Tensor& b)>;

constexpr int kRounds = 21;

struct Case {
  const char* name;
  int64_t m;
  int64_t n;
  int64_t k;
  bool a_is_transposed;
  bool b_is_transposed;
};

constexpr std::array<Case, 5> kCases = {{
    {"A prior's feed-forward layer", 1296, 4096, 512, false, true},
    {"Its input gradient", 1296, 512, 4096, false, false},
    {"Its weight gradient", 4096, 512, 1296, true, false},
    {"DALL-E 1's query, key and value", 2560, 1536, 256, false, true},
    {"One head's attention scores", 81, 82, 64, false, true},
}};

template <typename Function>
Function* Load(const std::string& library, const char* name) {
  void* handle = dlopen(library.c_str(), RTLD_NOW | RTLD_LOCAL);
  CHECK(handle != nullptr) << dlerror();
  void* function = dlsym(handle, name);
  CHECK(function != nullptr) << dlerror();
  return reinterpret_cast<Function*>(function);
}

Matmul OneDnn(const std::string& folder) {
  using Sgemm = int(char, char, int64_t, int64_t, int64_t, float, const float*, int64_t, const float*, int64_t, float,
                    float*, int64_t);
  auto* sgemm = Load<Sgemm>(folder + "/libdnnl.so", "dnnl_sgemm");
  return [sgemm](at::Tensor& c, const at::Tensor& a, const at::Tensor& b) {
    const auto order = [](const at::Tensor& x) { return x.is_contiguous() ? 'N' : 'T'; };
    const auto stride = [](const at::Tensor& x) { return std::max(x.stride(0), x.stride(1)); };
    CHECK_EQ(sgemm(order(a), order(b), c.size(0), c.size(1), a.size(1), 1, a.data_ptr<float>(), stride(a),
                   b.data_ptr<float>(), stride(b), 0, c.data_ptr<float>(), c.stride(0)),
             0);
  };
}

Matmul Blis(const std::string& folder) {
  using Sgemm = void(int, int, int64_t, int64_t, int64_t, const float*, const float*, int64_t, int64_t, const float*,
                     int64_t, int64_t, const float*, float*, int64_t, int64_t);
  auto* sgemm = Load<Sgemm>(folder + "/libblis.so", "bli_sgemm");
  return [sgemm](at::Tensor& c, const at::Tensor& a, const at::Tensor& b) {
    constexpr int kNoTranspose = 0;
    const float alpha = 1;
    const float beta = 0;
    sgemm(kNoTranspose, kNoTranspose, c.size(0), c.size(1), a.size(1), &alpha, a.data_ptr<float>(), a.stride(0),
          a.stride(1), b.data_ptr<float>(), b.stride(0), b.stride(1), &beta, c.data_ptr<float>(), c.stride(0), 1);
  };
}

at::Tensor RandomMatrix(int64_t rows, int64_t columns, bool transposed) {
  return transposed ? at::randn({columns, rows}).t() : at::randn({rows, columns});
}

// Prints a row of the table: the median GFLOP/s of each library.
void Measure(const Case& shape, const std::vector<Matmul>& libraries) {
  const at::Tensor a = RandomMatrix(shape.m, shape.k, shape.a_is_transposed);
  const at::Tensor b = RandomMatrix(shape.k, shape.n, shape.b_is_transposed);
  const at::Tensor expected = at::mm(a.to(at::kDouble), b.to(at::kDouble)).to(at::kFloat);
  const double gflop = 2e-9 * static_cast<double>(shape.m * shape.n * shape.k);
  const int repeats = 1 + static_cast<int>(1 / gflop);
  std::vector<std::vector<double>> rates(libraries.size());
  for (int round = 0; round < kRounds; ++round) {
    for (size_t i = 0; i < libraries.size(); ++i) {
      at::Tensor c = at::zeros_like(expected);
      const Clock::time_point start = Clock::now();
      for (int repeat = 0; repeat < repeats; ++repeat) libraries[i](c, a, b);
      rates[i].push_back(gflop * repeats / std::chrono::duration<double>(Clock::now() - start).count());
      CHECK(at::allclose(c, expected, 1e-3, 1e-3)) << "library " << i << " is wrong for " << shape.name;
    }
  }
  std::cout << absl::StrFormat("| %s | %d, %d, %d |", shape.name, shape.m, shape.n, shape.k);
  for (std::vector<double>& rate : rates) {
    std::ranges::sort(rate);
    std::cout << absl::StrFormat(" %.0f |", rate[kRounds / 2]);
  }
  std::cout << "\n";
}

void Run(const std::string& folder) {
  at::set_num_threads(1);
  const Matmul ours = [](at::Tensor& c, const at::Tensor& a, const at::Tensor& b) { MultiplyInto(c, a, b, false); };
  const Matmul mkl = [](at::Tensor& c, const at::Tensor& a, const at::Tensor& b) { at::mm_out(c, a, b); };
  const std::vector<Matmul> libraries = {ours, mkl, OneDnn(folder), Blis(folder)};
  std::cout << "| GFLOP/s | m, n, k | dalle2 | MKL | oneDNN | BLIS |\n|---|---|---|---|---|---|\n";
  for (const Case& shape : kCases) Measure(shape, libraries);
}

}  // namespace
}  // namespace dalle2

int main(int argc, char** argv) {
  CHECK_EQ(argc, 2) << "Run tools/benchmark_matmul.";
  dalle2::Run(argv[1]);
}
