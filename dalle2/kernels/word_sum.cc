#include "dalle2/kernels/word_sum.h"

#include <array>
#include <atomic>
#include <numeric>

#include "dalle2/kernels/simd/threads.h"

namespace dalle2 {
namespace {

constexpr int64_t kStreams = 8;
constexpr int64_t kLineWords = 8;
constexpr int64_t kWordsAhead = 8 * kLineWords;
constexpr int64_t kLeastShare = 32768;

uint64_t SumInStreams(const uint64_t* words, int64_t count) {
  const int64_t length = count / kStreams / kLineWords * kLineWords;
  std::array<uint64_t, kLineWords> sums = {};
  for (int64_t place = 0; place < length; place += kLineWords) {
    const int64_t ahead = std::min(kWordsAhead, length - place);
    for (int64_t stream = 0; stream < kStreams; ++stream) {
      const uint64_t* line = words + stream * length + place;
      __builtin_prefetch(line + ahead, /*write=*/0, /*locality=*/2);
      for (int64_t i = 0; i < kLineWords; ++i) sums[i] += line[i];
    }
  }
  return std::reduce(sums.begin(), sums.end()) + std::reduce(words + kStreams * length, words + count);
}

}  // namespace

at::Tensor WordSum(const at::Tensor& words) {
  if (!words.is_cpu()) return words.sum();
  const auto* data = static_cast<const uint64_t*>(words.const_data_ptr());
  std::atomic<uint64_t> sum = 0;
  InShares(words.numel(), kLeastShare,
           [&](int64_t first, int64_t end) { sum += SumInStreams(data + first, end - first); });
  return at::scalar_tensor(static_cast<int64_t>(sum.load()), at::kLong);
}

}  // namespace dalle2
