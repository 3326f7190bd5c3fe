// This rank's shards of all that training changes: the weights, Adam's moments and the EMA. A frozen parameter has only
// its weights, which are also its average.
#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "dalle2/distributed/parallel/parameter_store.h"
#include "dalle2/kernels/gpu/updates.h"
#include "dalle2/optim/adamw.h"
#include "dalle2/training/checksums.h"

namespace dalle2 {

class ModelState {
 public:
  // How many elements `memory` must have room for.
  static int64_t Elements(const Config& config, const std::vector<BucketPlan>& plans, int shards);

  // The config and the mesh must outlive it.
  ModelState(const Config& config, std::vector<BucketPlan> plans, const Mesh& mesh, at::Device device,
             at::ScalarType precision, StateMemory memory);

  ParameterStore& store() { return store_; }
  bool has_ema() const { return config_.ema().enabled(); }
  bool on_disk() const { return memory_.on_disk(); }

  // After the master weights have been filled: the average starts as their copy.
  void InitEma();
  // After anything has been filled, or read, from outside.
  void PublishWeights();

  // Updates from the store's gradients, which are `loss_scale` times too large.
  AdamW::Decision Update(int64_t step, double lr, const at::Tensor& loss, const at::Tensor& loss_scale);

  // Runs `work` while the network has the average, if there is one.
  void WithEmaWeights(const std::function<void()>& work);

  // Views, named as in a checkpoint.
  Pieces pieces() const;
  const at::Tensor& updates() const { return optimizer_.updates(); }

  struct Guarded {
    bool copies = false;  // Of the weights, that the network computes with.
    bool masters = false;
    bool optimizer = false;  // Adam's moments and the EMA.
  };
  // From now on, each update first checks that these are as the last one left them. The host does not wait for that.
  void Guard(const Guarded& guarded);
  // Checks them now too, and waits. Returns the first step before whose update they had changed.
  std::optional<int64_t> FindChangeInMemory(int64_t next_step);
  double GuardsHostSeconds() const;
  // A checksum of each buffer that pieces() covers.
  Tensors Checksums() const;

 private:
  // A run of one bucket's shard, which the host compares, updates and seals in one go.
  struct Chunk {
    int64_t begin;
    int64_t end;
    MemoryGuard guard;
  };

  std::vector<Chunk> GuardedChunksOf(size_t bucket, const Guarded& guarded) const;
  Tensors Shards(bool masters, bool moments) const;
  std::vector<gpu::FusedAdamW::Span> FusedSpans(int group) const;
  void UpdateFused(int64_t step, double lr, const AdamW::Decision& decision);
  void UpdateOnDevice(int64_t step, double lr, const AdamW::Decision& decision);
  void UpdateOnHost(int64_t step, double lr, const AdamW::Decision& decision);
  void UpdateBucketOnHost(size_t bucket, const at::Tensor& gradients, int64_t step, double lr,
                          const AdamW::Decision& decision);
  Tensors BuffersOf(size_t bucket) const;
  std::vector<AdamW::Slice> SlicesOf(size_t bucket, const at::Tensor& gradients, int64_t begin, int64_t end) const;

  const Config& config_;
  StateMemory memory_;
  ParameterStore store_;
  AdamW optimizer_;
  Tensors first_moments_;
  Tensors second_moments_;
  Tensors averages_;
  std::vector<std::vector<ParameterStore::Range>> ranges_;  // Of each trained bucket.
  std::vector<gpu::FusedAdamW> fused_;      // One for each optimizer group, if the GPU's kernel updates the state.
  std::vector<std::vector<Chunk>> chunks_;  // Of each trained bucket, if the host updates guarded shards.
  MemoryGuard shards_guard_;                // For the shards that have no chunks.
  MemoryGuard averages_guard_;              // Most steps leave the EMA alone, and need not read it.
  MemoryGuard copies_guard_;
  int64_t next_step_ = 1;  // As far as the guards have been told.
};

}  // namespace dalle2
