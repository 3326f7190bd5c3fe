// Which ranks do what together. Each pipeline stage takes a run of ranks, and each copy of its shards a run of those,
// so that the heaviest traffic stays within a node.
#pragma once

#include "absl/status/statusor.h"
#include "dalle2/config/config.pb.h"
#include "dalle2/distributed/comm/communicator.h"
#include "dalle2/distributed/parallel/batch_split.h"

namespace dalle2 {

struct MeshShape {
  // Refuses a layout that cannot work on this many ranks.
  static absl::StatusOr<MeshShape> Of(const Config& config, int ranks);

  int stages = 1;
  int data = 1;    // Ranks of a stage. They share each batch.
  int shards = 1;  // Ranks that hold one copy of a stage's state between them.
};

// Samples of one forward pass. The config must have its global batch size.
int64_t MicroBatchSize(const Config& config, const MeshShape& shape);

// What the rank with this number within its stage takes of each batch.
BatchShare ShareOfBatch(const Config& config, const MeshShape& shape, int data_rank);

// The groups of this rank.
struct Mesh {
  // All ranks call it.
  static Mesh Create(Communicator& world, const MeshShape& shape, at::Device device = at::kCPU);

  Communicator& pipeline;  // Its rank is the stage.
  Communicator& data;
  Communicator& shards;
  Communicator& replicas;  // They hold the same shard.
};

}  // namespace dalle2
