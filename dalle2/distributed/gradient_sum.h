// Sums one bucket's gradients over micro-batches and ranks, into the shard that this rank updates.
#pragma once

#include <functional>

#include "dalle2/distributed/mesh.h"

namespace dalle2 {

struct MicroBatch {
  int index = 0;  // In the order in which they go backward.
  int count = 1;

  bool first() const { return index == 0; }
  bool last() const { return index + 1 == count; }
};

class GradientSum {
 public:
  struct Options {
    int zero_stage = 0;
    bool bitwise = false;
    bool in_16_bits = false;

    // Otherwise a rank keeps a whole buffer, and sends it after the last micro-batch.
    bool sends_each_micro_batch() const { return zero_stage >= 2 || bitwise; }
  };

  GradientSum(int64_t length, const Mesh& mesh, const Options& options, at::Device device);

  // One parameter's gradient, and its place in the bucket.
  struct Term {
    int64_t offset;
    at::IntArrayRef shape;
    at::Tensor gradient;  // Undefined means zero.
  };
  void Add(const std::vector<Term>& terms, MicroBatch micro_batch);

  // Call it when all of a micro-batch has been added. It returns the first of the steps that finish the sum, or null.
  // Each returns the next in turn. All ranks must take them at the same points.
  struct Rest {
    std::function<Rest()> step;
  };
  Rest Send(MicroBatch micro_batch);

  const at::Tensor& shard() const { return shard_; }

 private:
  Rest SumReplicas();
  Rest SumInTree(const at::Tensor& whole, MicroBatch micro_batch);
  at::Tensor ForWire(const at::Tensor& values) const { return options_.in_16_bits ? values.to(at::kBFloat16) : values; }

  int64_t length_;
  const Mesh& mesh_;
  Options options_;
  at::Tensor whole_;
  at::Tensor shard_;  // A view of `whole_`, if that is kept.
  Tensors subtrees_;  // Sums that wait for their siblings.
};

// The order in which a rank must take its micro-batches for train.bitwise: by their numbers with the bits reversed.
int BitwiseOrder(int index, int count);

}  // namespace dalle2
