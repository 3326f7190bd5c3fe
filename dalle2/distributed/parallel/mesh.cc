#include "dalle2/distributed/parallel/mesh.h"

#include "dalle2/base/status.h"

namespace dalle2 {
namespace {

absl::Status CheckBitwise(const Config& config, const MeshShape& shape) {
  const TrainConfig& train = config.train();
  if (!train.deterministic())
    return BadInput(
        "train.bitwise needs deterministic kernels. Leave out train.deterministic=false, or train.bitwise.");
  if (!train.has_micro_batch_size() || !train.has_threads() || !train.has_global_batch_size()) {
    return BadInput(
        "train.bitwise needs train.global_batch_size, train.micro_batch_size and train.threads to be set, since other "
        "values give other bits.");
  }
  const int micro_batches = (train.global_batch_size() - 1) / train.micro_batch_size() + 1;
  if (shape.data > micro_batches) {
    return BadInput("train.bitwise needs a micro-batch for each rank. There are ", shape.data, " ranks, and ",
                    train.global_batch_size(), " samples in micro-batches of ", train.micro_batch_size(), " make ",
                    micro_batches, ". Start fewer ranks.");
  }
  if (shape.stages > 1 || config.parallel().reduce_in_16_bits()) {
    return BadInput(
        "train.bitwise does not go with parallel.pipeline_stages or reduce_in_16_bits. Leave out one or the other.");
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<MeshShape> MeshShape::Of(const Config& config, int ranks) {
  const ParallelConfig& parallel = config.parallel();
  MeshShape shape = {.stages = parallel.pipeline_stages(), .data = ranks / parallel.pipeline_stages()};
  if (ranks % shape.stages != 0)
    return BadInput("parallel.pipeline_stages is ", shape.stages, ", and there are ", ranks,
                    " ranks. Start a multiple of it.");
  if (shape.stages > 1 && parallel.zero_stage() > 1) {
    return BadInput(
        "parallel.zero_stage ", parallel.zero_stage(),
        " would communicate for each of a pipeline's micro-batches. With parallel.pipeline_stages it must be 0 or 1.");
  }
  if (parallel.has_shard_ranks() && parallel.zero_stage() == 0)
    return BadInput("parallel.shard_ranks needs parallel.zero_stage to be 1, 2 or 3.");
  if (parallel.zero_stage() > 0) shape.shards = parallel.has_shard_ranks() ? parallel.shard_ranks() : shape.data;
  if (shape.data % shape.shards != 0)
    return BadInput("parallel.shard_ranks is ", shape.shards, ". It must divide the ", shape.data,
                    " ranks that share a batch.");
  if (parallel.has_offload_dir() && parallel.offload() != ParallelConfig::disk)
    return BadInput("parallel.offload_dir needs parallel.offload=disk.");
  if (config.train().bitwise()) RETURN_IF_ERROR(CheckBitwise(config, shape));
  return shape;
}

int64_t MicroBatchSize(const Config& config, const MeshShape& shape) {
  const TrainConfig& train = config.train();
  if (train.bitwise()) return std::min(train.micro_batch_size(), train.global_batch_size());
  const int share = (train.global_batch_size() - 1) / shape.data + 1;
  if (train.has_micro_batch_size()) return std::min(train.micro_batch_size(), share);
  // That is what fits a rank's memory, also when fewer ranks go on with the run.
  const int most = train.has_batch_size_per_rank() ? std::min(train.batch_size_per_rank(), share) : share;
  // With four micro-batches for each stage, a pipeline stands idle for under a fifth of the time.
  return shape.stages == 1 ? most : std::clamp(share / (4 * shape.stages), 1, most);
}

BatchShare ShareOfBatch(const Config& config, const MeshShape& shape, int data_rank) {
  const BatchSizes sizes = {config.train().global_batch_size(), MicroBatchSize(config, shape), shape.data};
  if (!config.train().bitwise()) return ShareInRanges(sizes, data_rank);
  // ZeRO-2 and ZeRO-3 send after each micro-batch anyway, so that no rank holds all gradients.
  return ShareInSubtrees(sizes, data_rank, /*in_three_rounds=*/shape.data > 1 && config.parallel().zero_stage() < 2);
}

Mesh Mesh::Create(Communicator& world, const MeshShape& shape, at::Device device) {
  const auto group = [&](int count, int stride) -> Communicator& {
    const int first = world.rank() - world.rank() / stride % count * stride;
    std::vector<int> ranks(count);
    for (int i = 0; i < count; ++i) ranks[i] = first + i * stride;
    return world.Subgroup(ranks);
  };
  const Mesh mesh = {group(shape.stages, shape.data), group(shape.data, 1), group(shape.shards, 1),
                     group(shape.data / shape.shards, shape.shards)};
  // NCCL sets up a group at its first call, and all of the group's ranks must come to that. A pipeline's first call is
  // between two stages, which would wait for the others for ever. NCCL also takes its buffers now, while there is room.
  for (Communicator* each : {&world, &mesh.pipeline, &mesh.data, &mesh.shards, &mesh.replicas})
    each->AllReduce(at::zeros({1}, device))();
  return mesh;
}

}  // namespace dalle2
