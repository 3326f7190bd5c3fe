#include "dalle2/kernels/word_sum.h"

#include <atomic>
#include <numeric>

#include "dalle2/kernels/simd/threads.h"

namespace dalle2 {
namespace {

constexpr int64_t kStreams = 8;
constexpr int64_t kLineWords = 8;
constexpr int64_t kWordsAhead = 8 * kLineWords;
constexpr int64_t kLeastShare = 32768;

// A cache line as one vector. It may lie at any word of any buffer.
using Line [[gnu::vector_size(8 * kLineWords), gnu::aligned(8), gnu::may_alias]] = uint64_t;

[[gnu::target_clones("avx512f", "avx2", "default")]] uint64_t SumInStreams(const uint64_t* words, int64_t count) {
  const int64_t length = count / kStreams / kLineWords * kLineWords;
  // On AMD's Zen 5, prefetching makes the loop a tenth slower.
  const bool prefetches = __builtin_cpu_is("intel");
  Line sums = {};
  for (int64_t place = 0; place < length; place += kLineWords) {
    const int64_t ahead = std::min(kWordsAhead, length - place);
    for (int64_t stream = 0; stream < kStreams; ++stream) {
      const uint64_t* line = words + stream * length + place;
      if (prefetches) __builtin_prefetch(line + ahead, /*write=*/0, /*locality=*/3);
      sums += *reinterpret_cast<const Line*>(line);
    }
  }
  return __builtin_reduce_add(sums) + std::reduce(words + kStreams * length, words + count);
}

}  // namespace

int64_t WordSum(const at::Tensor& tensor) {
  const auto* words = static_cast<const uint64_t*>(tensor.const_data_ptr());
  const auto count = static_cast<int64_t>(tensor.nbytes() / sizeof(uint64_t));
  std::atomic<uint64_t> sum = 0;
  InShares(count, kLeastShare, [&](int64_t first, int64_t end) { sum += SumInStreams(words + first, end - first); });
  return static_cast<int64_t>(sum.load());
}

}  // namespace dalle2
