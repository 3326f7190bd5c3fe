#include "dalle2/kernels/simd/threads.h"

#include <omp.h>

#include <algorithm>
#include <vector>

namespace dalle2 {

int ComputeThreads() { return omp_in_parallel() != 0 ? 1 : omp_get_max_threads(); }

void InShares(int64_t count, int64_t least, const std::function<void(int64_t, int64_t)>& work) {
  const int64_t shares = std::min<int64_t>(ComputeThreads(), count / std::max<int64_t>(least, 1));
  if (shares < 2) return work(0, count);
#pragma omp parallel for schedule(static, 1)
  for (int64_t share = 0; share < shares; ++share) work(count * share / shares, count * (share + 1) / shares);
}

float* Scratch(int64_t floats) {
  struct alignas(64) Line {
    float values[16];
  };
  thread_local std::vector<Line> lines;
  if (std::ssize(lines) * 16 <= floats) lines = std::vector<Line>(floats / 16 + 1);
  return lines[0].values;
}

}  // namespace dalle2
