#include "dalle2/base/parallel.h"

#include <atomic>
#include <thread>

#include "absl/synchronization/mutex.h"
#include "dalle2/base/exceptions.h"
#include "dalle2/base/status.h"

namespace dalle2 {

absl::Status ForEachInParallel(int64_t count, int threads, const std::function<absl::Status(int64_t)>& work) {
  std::atomic<int64_t> next = 0;
  absl::Mutex mutex;
  absl::Status error;
  int64_t failed = count;
  const auto loop = [&] {
    for (int64_t index = next++; index < count; index = next++) {
      absl::Status status;
      try {
        status = work(index);
      } catch (const std::exception& exception) {
        status = FromException(exception);
      }
      if (status.ok()) continue;
      next = count;
      const absl::MutexLock lock(mutex);
      if (index < failed) std::tie(failed, error) = std::pair(index, status);
    }
  };
  {
    std::vector<std::jthread> team(std::min<int64_t>(threads, count));
    for (std::jthread& thread : team) thread = std::jthread(loop);
  }
  return error;
}

}  // namespace dalle2
