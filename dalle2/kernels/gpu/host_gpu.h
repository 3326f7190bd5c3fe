// For tests: while it lives, the CPU counts as a GPU, and the kernels' own source runs on it.
#pragma once

#include <map>
#include <mutex>
#include <string>

#include "dalle2/kernels/gpu/device/host_runner.h"
#include "dalle2/kernels/gpu/selection.h"

namespace dalle2::gpu {

class HostGpu {
 public:
  // New tensors are filled with NaN, so that an element which no kernel writes shows. Not so with `last_blocks`.
  explicit HostGpu(const HostOptions& options = {});
  HostGpu(const HostGpu&) = delete;
  HostGpu& operator=(const HostGpu&) = delete;
  ~HostGpu();

  // From now on, the kernel of this symbol leaves out the first of its blocks.
  void Break(const std::string& symbol) { broken_ = symbol; }

  // By symbol.
  std::map<std::string, int64_t> launches() const;

 private:
  std::string broken_;
  mutable std::mutex mutex_;
  std::map<std::string, int64_t> launches_;
};

}  // namespace dalle2::gpu
