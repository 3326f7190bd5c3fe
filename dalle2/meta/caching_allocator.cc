#include "dalle2/meta/caching_allocator.h"

#include <algorithm>

namespace dalle2 {
namespace {

constexpr int64_t kMib = 1 << 20;
constexpr int64_t kFirstAddress = 2 * kMib;

int64_t RoundUp(int64_t value, int64_t multiple) { return (value + multiple - 1) / multiple * multiple; }

int64_t SegmentSize(int64_t size) {
  if (size <= kMib) return 2 * kMib;
  return size < 10 * kMib ? 20 * kMib : RoundUp(size, 2 * kMib);
}

}  // namespace

int64_t CachingAllocator::Allocate(int64_t bytes) {
  const int64_t size = RoundUp(bytes, 512);
  const bool small = size <= kMib;
  FreeBlocks& pool = PoolOf(small);
  auto best_fit = pool.lower_bound({size, 0});
  if (best_fit == pool.end()) {
    const int64_t segment = kFirstAddress + reserved_bytes_;
    reserved_bytes_ += SegmentSize(size);
    blocks_[segment] = {SegmentSize(size), segment, small, 0};
    best_fit = pool.emplace(SegmentSize(size), segment).first;
  }
  const int64_t address = best_fit->second;
  pool.erase(best_fit);
  Block& block = blocks_.at(address);
  if (const int64_t rest = block.size - size; small ? rest > 0 : rest > kMib) {
    block.size = size;
    blocks_[address + size] = {rest, block.segment, small, 0};
    pool.emplace(rest, address + size);
  }
  block.requested = bytes;
  allocated_bytes_ += bytes;
  return address;
}

void CachingAllocator::Free(int64_t address) {
  auto freed = blocks_.find(address);
  largest_temporary_bytes_ = std::max(largest_temporary_bytes_, freed->second.requested);
  allocated_bytes_ -= std::exchange(freed->second.requested, 0);
  FreeBlocks& pool = PoolOf(freed->second.small);
  // It joins its free neighbours in the same segment.
  const auto take_if_free = [&](auto neighbour) {
    const Block& block = neighbour->second;
    return block.segment == freed->second.segment && pool.erase({block.size, neighbour->first}) == 1;
  };
  if (const auto next = std::next(freed); next != blocks_.end() && take_if_free(next)) {
    freed->second.size += next->second.size;
    blocks_.erase(next);
  }
  if (freed != blocks_.begin() && take_if_free(std::prev(freed))) {
    std::prev(freed)->second.size += freed->second.size;
    freed = std::prev(blocks_.erase(freed));
  }
  pool.emplace(freed->second.size, freed->first);
}

}  // namespace dalle2
