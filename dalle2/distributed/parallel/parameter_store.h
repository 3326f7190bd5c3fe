// Holds the weights and gradients of a pipeline stage's blocks in a few flat fp32 buffers, the buckets. It does the
// work of DDP and of FSDP. A rank owns and updates a shard of each bucket, its master weights, which under ZeRO
// (Rajbhandari et al., 2020) is only a part. Every parameter is a view of its bucket, or in mixed precision
// on a GPU of the bucket's CastWeights. Frozen parameters are in buckets of their own, which hold only weights.
//
// Protocol. All ranks make the same calls in the same order, since most of them start or wait for a collective.
//   1. Fill WeightPieces(), by Initialize() or from a checkpoint, and call Publish().
//   2. Forward: Acquire(), run the block, Release(), from the first block to the last. Under ZeRO-3, Acquire() waits
//      for the bucket's all-gather and starts the next bucket's, and Release() frees a bucket that is no longer needed.
//   3. Backward: the same from the last block to the first, with AddGradients() for each. A bucket's reduction starts
//      when its first block has its gradients, and overlaps the rest of backward.
//   4. After the last micro-batch, WaitForGradients(). Only then are gradients() and GradientNorm() valid.
//   5. The optimizer updates masters(), and PublishUpdate() makes the network use them. The next step begins at 2.
#pragma once

#include <deque>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "dalle2/distributed/parallel/buckets.h"
#include "dalle2/distributed/parallel/cast_weights.h"
#include "dalle2/distributed/parallel/gradient_sum.h"
#include "dalle2/distributed/parallel/state_memory.h"

namespace dalle2 {

class ParameterStore {
 public:
  // Binds the parameters, which are zero until Publish. The mesh and the memory must outlive it.
  ParameterStore(std::vector<BucketPlan> plans, const Mesh& mesh, const GradientSum::Options& options,
                 at::Device device, StateMemory& memory, at::ScalarType precision = at::kFloat);

  // What this rank owns of each trained bucket. Other state, such as Adam's moments, is laid out in the same way.
  // A pipeline stage that is wholly frozen has none.
  const Tensors& masters() const { return masters_; }
  Tensors gradients() const;
  // A run of a shard's elements that the optimizer treats alike.
  struct Range {
    int64_t begin;
    int64_t end;
    bool decays;
    int group;
    at::Tensor copy;  // If publishes_in_place(): the 16-bit value that the network reads, unless it reads the masters.
  };
  // With `by_parameter` each parameter is a range, and has its copy. That needs publishes_in_place().
  // `group_of` gives a parameter's optimizer group by its name.
  std::vector<Range> RangesOf(size_t bucket, bool by_parameter,
                              const std::function<int(const std::string&)>& group_of) const;
  // Whether this rank has all master weights on the device. An optimizer that writes the ranges' copies then need not
  // call PublishUpdate().
  bool publishes_in_place() const;
  // The parts of the parameters in such shards, each named `prefix` + its name.
  Pieces PiecesOf(const Tensors& shards, const std::string& prefix) const;
  // The same of the master weights, the frozen ones included.
  Pieces WeightPieces(const std::string& prefix) const;
  // The flat buffers of the frozen weights, as masters() are those of the trained ones.
  Tensors FrozenShards() const;
  // The other buffers that hold weights from one update to the next: the gathered, uploaded and 16-bit ones.
  Tensors PublishedCopies() const;

  // Fills the master weights.
  void Initialize(uint64_t seed);
  // Makes the network compute with them, after they have changed.
  void Publish();
  // The same if only masters() have changed. It does not gather the frozen weights again.
  void PublishUpdate() { PublishTrained(masters_); }
  // Makes it compute with other shards in place of masters() for a while.
  void With(const Tensors& shards, const std::function<void()>& work);

  // A block's weights can be read only between these two. Blocks must come in their order, or in its reverse.
  enum class Direction { kForward, kBackward };
  void Acquire(size_t block, Direction direction);
  void Release(size_t block, Direction direction);

  // Takes a gradient for each of the block's trained parameters, where undefined means zero. All blocks come, last to
  // first.
  void AddGradients(size_t block, const Tensors& gradients, MicroBatch micro_batch);
  // After the last micro-batch, waits until the gradients are the sums over all ranks.
  void WaitForGradients();
  // Over all stages, and with the same bits however the shards are cut. A scalar on the device.
  at::Tensor GradientNorm() const;

 private:
  struct Bucket {
    void WaitForWeights();
    void SetPresent(bool wanted);

    BucketPlan plan;
    std::optional<GradientSum> gradients;  // Unless it is frozen.
    at::Tensor master;                     // This rank's shard.
    at::Tensor source;                     // The shard that the weights are gathered from.
    // Under ZeRO-3, the memory of these two is there only while it is needed.
    at::Tensor weights;  // In fp32. With `cast` it is undefined, unless it is the masters.
    std::optional<CastWeights> cast;
    Communicator::Wait all_gather;  // Null unless one is pending.
    bool present = true;            // Whether the weights have their memory.
  };

  // Blocks whose weights are gathered and freed together, as in an FSDP unit.
  struct Unit {
    BlockRange blocks;
    bool in_backward;
    std::vector<Bucket*> buckets;  // A trained one, a frozen one, or both in that order.
  };

  Bucket& AddBucket(BucketPlan plan, at::ScalarType precision);
  size_t UnitOf(size_t block) const;
  const Unit* NextUnit(size_t index, Direction direction) const;
  void AppendPieces(const Bucket& bucket, const at::Tensor& shard, const std::string& prefix, Pieces& pieces) const;
  at::Tensor OwnPart(const Bucket& bucket) const;
  void PublishTrained(const Tensors& shards);
  void Refresh(Bucket& bucket);
  void Fetch(Bucket& bucket);
  void FetchIfAbsent(const Unit& unit);
  void Drop(Bucket& bucket) const;
  void WaitForOldestReduce();

  const Mesh& mesh_;
  GradientSum::Options options_;
  at::Device device_;
  StateMemory& memory_;
  std::deque<Bucket> trained_;
  std::deque<Bucket> frozen_;
  std::vector<Unit> units_;
  Tensors masters_;  // Views of the buckets' `weights`, where those are fp32 and stay on the device.
  std::deque<GradientSum::PendingReduce> sums_;
  std::deque<GradientSum::PendingReduce> later_sums_;  // Their second steps, which are waited for at the end.
};

}  // namespace dalle2
