// The bookkeeping of PyTorch's CUDA caching allocator, with its default settings, on one stream. It hands out addresses
// with no memory behind them, to find how much a sequence of allocations makes the real one reserve.
#pragma once

#include <cstdint>
#include <map>
#include <set>
#include <utility>

namespace dalle2 {

class CachingAllocator {
 public:
  // Returns an address, which is never 0. `bytes` must be above 0.
  int64_t Allocate(int64_t bytes);
  void Free(int64_t address);

  // Taken from the device. It never falls.
  int64_t reserved_bytes() const { return reserved_bytes_; }
  // Asked for, and not yet freed.
  int64_t allocated_bytes() const { return allocated_bytes_; }
  // The largest allocation that has been freed again.
  int64_t largest_temporary_bytes() const { return largest_temporary_bytes_; }

 private:
  // A part of a segment, which is what one cudaMalloc gives.
  struct Block {
    int64_t size;
    int64_t segment;    // Its address.
    bool small;         // Which pool the segment belongs to.
    int64_t requested;  // 0 if the block is free.
  };
  using FreeBlocks = std::set<std::pair<int64_t, int64_t>>;  // Sizes and addresses.

  FreeBlocks& PoolOf(bool small) { return small ? small_pool_ : large_pool_; }

  std::map<int64_t, Block> blocks_;  // By address.
  FreeBlocks small_pool_;
  FreeBlocks large_pool_;
  int64_t reserved_bytes_ = 0;
  int64_t allocated_bytes_ = 0;
  int64_t largest_temporary_bytes_ = 0;
};

}  // namespace dalle2
