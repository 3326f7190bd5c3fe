// Accumulates one bucket's gradients over micro-batches, and reduces them over ranks into the shard that this rank
// updates. Without ZeRO that is an all-reduce, with ZeRO a reduce-scatter, and with train.bitwise an all-to-all for
// each round of batch_split.h, whose parts are added in a fixed tree.
//
// Protocol, for each micro-batch of a step in turn:
//   1. Add() once for each block of the bucket. The step's first micro-batch overwrites, so nothing is ever zeroed.
//   2. Send() starts the collective, if this micro-batch has one, and returns at once.
//   3. Call the PendingReduce's wait(). It may start a second collective, and then returns that one's PendingReduce.
// The micro-batches' reductions must be waited for in order, and at the same points on all ranks.
// shard() holds the step's gradient once the last of them is over, and until the next step's first Add().
#pragma once

#include <functional>

#include "dalle2/distributed/parallel/mesh.h"
#include "dalle2/distributed/parallel/tree_sum.h"

namespace dalle2 {

struct MicroBatch {
  int index = 0;  // In the order in which they go backward.
  int count = 1;
  bool is_filler = false;  // Its gradients are thrown away. The first is never a filler.

  bool first() const { return index == 0; }
  bool last() const { return index + 1 == count; }
};

class GradientSum {
 public:
  struct Options {
    int zero_stage = 0;
    bool in_16_bits = false;
    std::vector<TreeRound> rounds;  // Only with train.bitwise.

    bool bitwise() const { return !rounds.empty(); }
    // Otherwise a rank adds them up in one buffer, which it keeps, and sends that after the last micro-batch.
    bool buffers_each_micro_batch() const { return zero_stage >= 2 || bitwise(); }
  };

  GradientSum(int64_t length, const Mesh& mesh, const Options& options, at::Device device);

  // One parameter's gradient, and its place in the bucket.
  struct Term {
    int64_t offset;
    at::IntArrayRef shape;
    at::Tensor gradient;  // Undefined means zero.
  };
  void Add(const std::vector<Term>& terms, MicroBatch micro_batch);

  struct PendingReduce {
    std::function<PendingReduce()> wait;  // Null if nothing is pending.
  };
  PendingReduce Send(MicroBatch micro_batch);

  const at::Tensor& shard() const { return shard_; }

 private:
  PendingReduce SumReplicas();
  PendingReduce SumInTree(const at::Tensor& whole, MicroBatch micro_batch);
  PendingReduce ExchangeSubtrees(at::Tensor subtree, size_t round);
  at::Tensor ForWire(const at::Tensor& values) const { return options_.in_16_bits ? values.to(at::kBFloat16) : values; }

  int64_t length_;
  const Mesh& mesh_;
  Options options_;
  at::Tensor whole_;
  at::Tensor shard_;  // A view of `whole_`, if that is kept.

  // For train.bitwise.
  TreeSum own_sum_;      // Of this rank's micro-batches in this round, over the whole bucket.
  TreeSum part_sum_;     // Of all micro-batches so far, over this rank's part of the bucket.
  Tensors round_ranks_;  // Each round's `ranks`, on the device.
};

}  // namespace dalle2
