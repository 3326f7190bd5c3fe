#include "dalle2/distributed/parallel/batch_split.h"

#include <algorithm>
#include <bit>
#include <numeric>

namespace dalle2 {
namespace {

constexpr int kFewRounds = 3;

int64_t CeilDiv(int64_t dividend, int64_t divisor) { return (dividend + divisor - 1) / divisor; }

// The micro-batches' numbers as the tree's leaves, from left to right. They are sorted by their reversed bits, so the
// tree first joins those that differ in the highest bit. Stored runs depend on this order.
std::vector<int64_t> LeafOrder(int64_t count) {
  std::vector<int64_t> order = {0};
  for (auto bit = static_cast<int64_t>(std::bit_ceil<uint64_t>(count) / 2); bit > 0; bit /= 2) {
    const size_t half = order.size();
    for (size_t i = 0; i < half; ++i) order.push_back(order[i] + bit);
  }
  std::erase_if(order, [&](int64_t number) { return number >= count; });
  return order;
}

// Up to three powers of two, largest first, with the least sum that reaches `micro_batches`. The largest is as small as
// it can be, because a rank holds log2(size) partial sums of all gradients.
std::vector<int> FewRoundSizes(unsigned micro_batches) {
  while (std::popcount(micro_batches) > kFewRounds) ++micro_batches;
  std::vector<int> sizes;
  for (; micro_batches > 0; micro_batches -= sizes.back())
    sizes.push_back(static_cast<int>(std::bit_floor(micro_batches)));
  while (sizes.size() < kFewRounds && sizes.front() > 1 && std::ranges::count(sizes, sizes.front()) == 1) {
    sizes.front() /= 2;
    sizes.push_back(sizes.front());
    std::ranges::sort(sizes, std::greater());
  }
  return sizes;
}

// Gives the micro-batches their rows, and joins neighbours into ranges.
void LayOutRows(BatchShare& share) {
  std::vector<SampleRange*> by_slot;
  for (SampleRange& micro_batch : share.micro_batches) {
    if (!micro_batch.is_filler) by_slot.push_back(&micro_batch);
  }
  std::ranges::sort(by_slot, {}, &SampleRange::first_slot);
  for (int64_t row = 0; SampleRange* micro_batch : by_slot) {
    micro_batch->first_row = row;
    row += micro_batch->samples;
    if (!share.ranges.empty() &&
        share.ranges.back().first_slot + share.ranges.back().samples == micro_batch->first_slot) {
      share.ranges.back().samples += micro_batch->samples;
    } else {
      share.ranges.push_back(*micro_batch);
    }
  }
}

}  // namespace

std::vector<int64_t> BatchShare::Slots() const {
  std::vector<int64_t> slots(samples());
  for (const SampleRange& range : ranges) {
    const auto first = slots.begin() + range.first_row;
    std::iota(first, first + range.samples, range.first_slot);
  }
  return slots;
}

BatchShare ShareInRanges(const BatchSizes& sizes, int rank) {
  const int64_t begin = CeilDiv(rank * sizes.global_batch, sizes.ranks);
  const int64_t end = CeilDiv((rank + 1) * sizes.global_batch, sizes.ranks);
  BatchShare share = {.global_batch = sizes.global_batch};
  for (int64_t slot = begin; slot < end; slot += sizes.micro_batch)
    share.micro_batches.push_back({.first_slot = slot, .samples = std::min(sizes.micro_batch, end - slot)});
  // The ranks that have one more micro-batch have one sample in it.
  const int64_t most = CeilDiv(CeilDiv(sizes.global_batch, sizes.ranks), sizes.micro_batch);
  share.micro_batches.resize(most, {.first_slot = begin, .samples = 1, .is_filler = true});
  LayOutRows(share);
  return share;
}

BatchShare ShareInSubtrees(const BatchSizes& sizes, int rank, bool in_three_rounds) {
  const std::vector<int64_t> leaves = LeafOrder(CeilDiv(sizes.global_batch, sizes.micro_batch));
  const int64_t most = CeilDiv(std::ssize(leaves), sizes.ranks);
  BatchShare share = {.global_batch = sizes.global_batch};
  int64_t next_leaf = 0;
  // Since the sizes never grow, each subtree starts at a multiple of its size. Only the very last may be cut short.
  for (const int size : in_three_rounds ? FewRoundSizes(most) : std::vector(most, 1)) {
    std::vector<int64_t> starts;
    for (; std::ssize(starts) < sizes.ranks && next_leaf < std::ssize(leaves); next_leaf += size)
      starts.push_back(next_leaf);
    // The ranks take them in the order of their samples. That keeps a rank's samples together, in few lanes of data.
    std::vector<int64_t> by_rank = starts;
    std::ranges::sort(by_rank, {}, [&](int64_t leaf) { return leaves[leaf]; });
    TreeRound& round = share.rounds.emplace_back(TreeRound{size, std::vector<int64_t>(starts.size())});
    for (int64_t owner = 0; owner < std::ssize(by_rank); ++owner)
      round.ranks[(by_rank[owner] - starts[0]) / size] = owner;

    const int64_t first_leaf = rank < std::ssize(by_rank) ? by_rank[rank] : std::ssize(leaves);
    for (int64_t leaf = first_leaf; leaf < first_leaf + size; ++leaf) {
      const bool is_filler = leaf >= std::ssize(leaves);
      const int64_t slot = is_filler ? 0 : leaves[leaf] * sizes.micro_batch;
      share.micro_batches.push_back({.first_slot = slot,
                                     .samples = std::min(sizes.micro_batch, sizes.global_batch - slot),
                                     .is_filler = is_filler});
    }
  }
  LayOutRows(share);
  // The first round has work for every rank.
  for (SampleRange& micro_batch : share.micro_batches) {
    if (!micro_batch.is_filler) continue;
    micro_batch = share.micro_batches.front();
    micro_batch.is_filler = true;
  }
  return share;
}

}  // namespace dalle2
