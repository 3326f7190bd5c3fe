#include "dalle2/distributed/platform/host_memory.h"

#include <malloc.h>

#include "c10/core/CPUAllocator.h"
#include "dalle2/base/torch.h"

namespace dalle2 {
namespace {

// LibTorch's own allocator calls posix_memalign, which asks the heap for more than it hands out. So it never reuses
// the hole that a tensor of the same size left, and the heap fragments. This one aligns within a plain block.
class ReusingAllocator : public c10::Allocator {
 public:
  c10::DataPtr allocate(size_t bytes) override {
    constexpr size_t kAlignment = 64;
    if (bytes == 0) return {nullptr, at::kCPU};
    auto* block = static_cast<char*>(bytes < SIZE_MAX / 2 ? std::malloc(bytes + kAlignment) : nullptr);
    TORCH_CHECK_WITH(OutOfMemoryError, block != nullptr, "can't allocate memory: the host has no room for ", bytes,
                     " bytes.");
    const auto offset = static_cast<char>(kAlignment - reinterpret_cast<uintptr_t>(block) % kAlignment);
    char* data = block + offset;
    data[-1] = offset;
    c10::profiledCPUMemoryReporter().New(data, bytes);
    return {data, data, Free, at::kCPU};
  }

  c10::DeleterFnPtr raw_deleter() const override { return Free; }
  void copy_data(void* to, const void* from, size_t bytes) const override { default_copy_data(to, from, bytes); }

 private:
  static void Free(void* pointer) {
    if (pointer == nullptr) return;
    c10::profiledCPUMemoryReporter().Delete(pointer);
    std::free(static_cast<char*>(pointer) - static_cast<char*>(pointer)[-1]);
  }
};

// Each step frees and allocates the same activations. Returning them to the kernel makes each step fault them in again.
// But the buffers that come and go for each bucket of a sharded or offloaded model would fragment the heap until it
// took as much as the whole model, so there the large ones are returned.
void KeepFreedMemory(const ParallelConfig& parallel) {
  if (parallel.zero_stage() > 0 || parallel.offload() != ParallelConfig::none || parallel.pipeline_stages() > 1) {
    mallopt(M_MMAP_THRESHOLD, 4 << 20);
  } else {
    mallopt(M_MMAP_MAX, 0);
  }
  mallopt(M_TRIM_THRESHOLD, -1);
}

}  // namespace

void SetUpHostMemory(const ParallelConfig& parallel) {
  // oneDNN frees with whichever allocator is current, so there is one from before it first runs.
  static auto* const allocator = new ReusingAllocator();
  c10::SetCPUAllocator(allocator);
  KeepFreedMemory(parallel);
}

}  // namespace dalle2
