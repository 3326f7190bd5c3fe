// The order of work on the device. Kernels take no time, so a stream only has to remember the operations that wait for
// other ranks. As on a GPU, queuing one does not block the host. It holds up its stream, each stream that waits for an
// event behind it, and a host that synchronises with those.
#pragma once

#include <cuda_runtime_api.h>

#include <functional>

namespace null_gpu {

// `start` is called once, when the earlier work of `stream` is done. `finished` is then polled until it returns true.
// Both are called under the Lock, from any thread.
void Enqueue(cudaStream_t stream, std::function<void()> start, std::function<bool()> finished);

void WaitForStream(cudaStream_t stream);

// Blocks the calling thread, which must not hold the Lock.
void WaitUntil(const std::function<bool()>& condition);

}  // namespace null_gpu
