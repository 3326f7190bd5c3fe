// A bucket's weights as a GPU computes with them in mixed precision. Those that go only into matrix products and
// convolutions are kept in 16 bits, the convolutions' channels-last. So no forward pass casts a weight or lays it out
// again. The others, such as the gains of norms and embedding tables, stay in fp32.
//
// Under ZeRO the ranks all-gather the bucket in 16 bits. The fp32 parameters are few, and pass through an all-reduce to
// which each rank brings its own parts and zeros, so they arrive exactly.
#pragma once

#include "dalle2/distributed/comm/communicator.h"
#include "dalle2/distributed/parallel/buckets.h"

namespace dalle2 {

class CastWeights {
 public:
  // Whether a bucket is kept in this way. That needs the GPU's copy kernel, and a parameter to cast.
  static bool Suits(const BucketPlan& plan, at::Device device, at::ScalarType precision);

  // `whole` is the bucket in fp32, if this rank keeps that on the device. The fp32 parameters are then views of it.
  CastWeights(const BucketPlan& plan, const at::Tensor& whole, at::Device device, at::ScalarType precision);

  // What the network reads, for each of the plan's places.
  const Tensors& values() const { return values_; }
  // The memory that this object owns.
  Tensors buffers() const { return {cast_, exact_}; }

  // Starts to fill the values. `shard` is this rank's part of the bucket, in fp32 on the device. If there is something
  // to wait for, the result does that. All of `shards` call it.
  Communicator::Wait Fill(const at::Tensor& shard, Communicator& shards) const;

 private:
  // A parameter whose value has memory of its own.
  struct Copy {
    int64_t offset;  // In the bucket.
    at::Tensor value;
  };

  static void CopyFrom(const at::Tensor& bucket, const std::vector<Copy>& copies);
  void TakeOwnExactParts(const at::Tensor& shard, int64_t first) const;

  at::Tensor cast_;   // As long as the bucket, with each cast parameter at its offset there.
  at::Tensor exact_;  // The fp32 parameters, one after another.
  std::vector<Copy> cast_copies_;
  std::vector<Copy> exact_copies_;
  Tensors values_;
};

}  // namespace dalle2
