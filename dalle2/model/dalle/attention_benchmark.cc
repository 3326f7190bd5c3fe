// Each sparse pattern against LibTorch's fused causal attention, interleaved, at 256 text and 1,024 image tokens.

#include <algorithm>
#include <array>
#include <chrono>
#include <iostream>

#include "absl/strings/str_format.h"
#include "dalle2/model/dalle/positions.h"

namespace dalle2 {
namespace {

using Clock = std::chrono::steady_clock;

constexpr int kRounds = 21;

double Median(std::vector<double> values) {
  std::ranges::sort(values);
  return values[values.size() / 2];
}

void Run() {
  DalleConfig config;
  const std::array types = {DalleConfig::full, DalleConfig::axial_row, DalleConfig::axial_col, DalleConfig::conv_like,
                            DalleConfig::sparse};
  for (const auto type : types) config.add_attn_types(type);
  const Positions positions(config);
  Tensors qkv;
  for (int i = 0; i < 3; ++i)
    qkv.push_back(at::randn({2, config.heads(), positions.length(), config.dim_head()}).requires_grad_());
  const at::Tensor gradient = at::randn_like(qkv[0]);
  std::array<std::array<std::vector<double>, 2>, types.size()> seconds;
  for (int round = 0; round < kRounds; ++round) {
    for (size_t i = 0; i < types.size(); ++i) {
      const SparseAttention* pattern = positions.Pattern(types[i]);
      const Clock::time_point start = Clock::now();
      const at::Tensor out = pattern == nullptr
                                 ? at::scaled_dot_product_attention(qkv[0], qkv[1], qkv[2], {}, 0, /*is_causal=*/true)
                                 : pattern->Attend(qkv[0], qkv[1], qkv[2]);
      const Clock::time_point middle = Clock::now();
      torch::autograd::grad({out}, qkv, {gradient});
      seconds[i][0].push_back(std::chrono::duration<double>(middle - start).count());
      seconds[i][1].push_back(std::chrono::duration<double>(Clock::now() - middle).count());
    }
  }
  std::cout << "| Attention | Forward, ms | Backward, ms | Times as fast: forward | backward | both "
               "|\n|---|---|---|---|---|---|\n";
  const auto median = [&](size_t type, int pass) { return 1000 * Median(seconds[type][pass]); };
  for (size_t i = 0; i < types.size(); ++i) {
    std::cout << absl::StrFormat("| %s | %.1f | %.1f | %.2f | %.2f | %.2f |\n", DalleConfig::Attention_Name(types[i]),
                                 median(i, 0), median(i, 1), median(0, 0) / median(i, 0), median(0, 1) / median(i, 1),
                                 (median(0, 0) + median(0, 1)) / (median(i, 0) + median(i, 1)));
  }
}

}  // namespace
}  // namespace dalle2

int main() { dalle2::Run(); }
