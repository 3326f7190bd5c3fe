// Which samples of the global batch a data-parallel rank takes, and in which micro-batches. The number of ranks need
// not divide the batch. All ranks still run equally many micro-batches, since ZeRO communicates in each: a rank that
// has too few repeats some samples, and throws the result away.
#pragma once

#include <cstdint>
#include <vector>

namespace dalle2 {

// Neighbouring samples. A slot is a place in the global batch, and a row is a place in this rank's share.
struct SampleRange {
  int64_t first_slot = 0;
  int64_t first_row = 0;
  int64_t samples = 0;
  bool is_filler = false;  // The samples are also in another micro-batch, and only that one counts.
};

// With train.bitwise, the micro-batches' gradients are the leaves of one binary tree, and a step is a few rounds. In a
// round each rank sums one subtree by itself. The ranks then exchange those sums.
struct TreeRound {
  int micro_batches = 1;       // Of each rank. It is a power of two, and no larger than in the round before.
  std::vector<int64_t> ranks;  // Those that have a subtree, from left to right. The others run fillers.
};

struct BatchShare {
  int64_t samples() const { return ranges.back().first_row + ranges.back().samples; }
  // The slot of each row.
  std::vector<int64_t> Slots() const;

  int64_t global_batch = 0;
  std::vector<SampleRange> ranges;         // In the order of their rows, which is that of their slots too.
  std::vector<SampleRange> micro_batches;  // In the order in which they run.
  std::vector<TreeRound> rounds;           // Only with train.bitwise. They are the same on all ranks.
};

struct BatchSizes {
  int64_t global_batch = 1;
  int64_t micro_batch = 1;
  int ranks = 1;
};

// Each rank takes one range. Their sizes differ by at most one sample, and rank 0's is the largest.
BatchShare ShareInRanges(const BatchSizes& sizes, int rank);

// For train.bitwise. The micro-batches and their tree are the same on any number of ranks, up to one for each
// micro-batch. A round sends all gradients once. With `in_three_rounds` there are at most three, which with the
// all-gather at the end is twice the traffic of an all-reduce. Otherwise there is one for each micro-batch.
BatchShare ShareInSubtrees(const BatchSizes& sizes, int rank, bool in_three_rounds);

}  // namespace dalle2
