#pragma once

#include <cstdint>
#include <functional>

#include "absl/status/statusor.h"

namespace dalle2 {

// Calls `work` for 0 to count - 1 on up to `threads` threads of its own, so that it may also wait for a disk or a
// server. It starts no more work after an error, and returns the error of the lowest index.
absl::Status ForEachInParallel(int64_t count, int threads, const std::function<absl::Status(int64_t)>& work);

// For work that waits for a file system or a server, and not for a core.
inline constexpr int kWaitingThreads = 16;

}  // namespace dalle2
