#include "dalle2/kernels/gpu/host_gpu.h"

namespace dalle2::gpu {

HostGpu::HostGpu(const HostOptions& options) {
  at::globalContext().setDeterministicAlgorithms(options.last_blocks == 0, /*warn_only=*/true);
  at::globalContext().setDeterministicFillUninitializedMemory(true);
  LauncherOf(at::kCPU) = [this, options](const char* symbol, const Grid& grid, const void* arguments) {
    {
      const std::scoped_lock lock(mutex_);
      ++launches_[symbol];
    }
    if (symbol != broken_) {
      RunOnHost(symbol, grid, arguments, options);
    } else if (grid.blocks > 1) {
      RunOnHost(symbol, grid, arguments, {options.real_threads, grid.blocks - 1});
    }
  };
}

HostGpu::~HostGpu() {
  LauncherOf(at::kCPU) = nullptr;
  EnableOnly(~KernelSet());
  at::globalContext().setDeterministicAlgorithms(false, /*warn_only=*/false);
}

std::map<std::string, int64_t> HostGpu::launches() const {
  const std::scoped_lock lock(mutex_);
  return launches_;
}

}  // namespace dalle2::gpu
