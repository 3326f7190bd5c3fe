// Runs a kernel on the host, one block after another, so that tests need no GPU.
//
// It shows what the source computes, its races within a block, and its accesses out of bounds. It does not show what
// nvcc makes of the source, or races between blocks.
#pragma once

#include <string_view>

#include "dalle2/kernels/gpu/device/thread.h"

namespace dalle2::gpu {

struct HostOptions {
  // With true, each of a block's threads is a thread of the host, which the sanitizers can watch. With false they take
  // turns on the caller's thread, which is many times faster.
  bool real_threads = false;
  // If positive, only this many blocks run, the last ones. That is for tensors too large to touch.
  int64_t last_blocks = 0;
};

void RunOnHost(std::string_view symbol, const Grid& grid, const void* arguments, const HostOptions& options);

}  // namespace dalle2::gpu
