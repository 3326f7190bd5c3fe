// A device whose tensors have shapes, strides and types but no data, like PyTorch's meta device, and which allocates as
// a CUDA GPU does. A whole training step of any model runs on it in a fraction of a second, in every build. That is how
// `--dry_run` finds a GPU's peak memory, and how FLOPs are counted.
//
// Autograd and autocast work, and every value reads as zero. LibTorch's own meta device would not do, as it has no
// autocast and lacks many operators in C++. So this takes the slot of the MAIA device, which has no back end in
// LibTorch and has CUDA's autocast rules.
#pragma once

#include <memory>

#include "dalle2/base/torch.h"
#include "dalle2/meta/caching_allocator.h"

namespace dalle2 {

// The first call registers it.
at::Device MetaGpu();

// While it lives, this thread's tensors on the meta GPU are counted here, and not in an enclosing one.
class MetaMemory {
 public:
  MetaMemory();
  MetaMemory(const MetaMemory&) = delete;
  MetaMemory& operator=(const MetaMemory&) = delete;
  ~MetaMemory();

  const CachingAllocator& allocator() const { return *own_; }

 private:
  std::shared_ptr<CachingAllocator> own_;  // Tensors may outlive this.
  std::shared_ptr<CachingAllocator> enclosing_;
};

}  // namespace dalle2
