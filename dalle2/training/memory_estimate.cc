#include "dalle2/training/memory_estimate.h"

#include <bit>
#include <cmath>
#include <map>
#include <set>
#include <span>

#include "dalle2/distributed/parallel/buckets.h"
#include "dalle2/meta/meta_gpu.h"
#include "dalle2/training/fine_tuning.h"
#include "dalle2/training/gpu_peak.h"

namespace dalle2 {
namespace {

// `amp` is bf16, as on an A100 or later, unless the config asks for the CPU.
at::ScalarType GpuPrecision(const TrainConfig& train) {
  if (train.precision() == TrainConfig::fp32) return at::kFloat;
  if (train.precision() == TrainConfig::amp && train.device() == TrainConfig::cpu) return at::kFloat;
  return train.precision() == TrainConfig::fp16 ? at::kHalf : at::kBFloat16;
}

double Activations(const std::vector<BlockCost>& costs, BlockRange blocks, const Config& config, int64_t micro_batch,
                   int64_t in_flight) {
  double kept = 0;
  double largest = 0;
  for (const BlockCost& cost : std::span(costs).subspan(blocks.begin, blocks.end - blocks.begin)) {
    kept += (config.parallel().recompute() && cost.runs_backward ? cost.output_bytes : cost.kept_bytes).At(micro_batch);
    largest = std::max(largest, cost.kept_bytes.At(micro_batch));
  }
  return kept * static_cast<double>(in_flight) + largest * (config.parallel().recompute() ? 2 : 1);
}

// Of the activations that cross a cut, or of the gradients that come back.
double BytesAcross(const Network& network, const std::vector<BlockCost>& costs, size_t cut, int64_t samples,
                   bool gradients) {
  double bytes = 0;
  const std::vector<std::string> names =
      cut < costs.size() ? TensorsCrossingBoundary(network, cut) : std::vector<std::string>();
  for (size_t i = 0; i < cut; ++i) {
    if (gradients && !costs[i].runs_backward) continue;
    const std::vector<std::string>& writes = network.blocks()[i].writes;
    if (std::ranges::find_first_of(writes, names) != writes.end()) bytes += costs[i].output_bytes.At(samples);
  }
  return bytes;
}

// Bytes of a stage's parameters, in fp32.
struct BucketBytes {
  double trained = 0;
  double frozen = 0;
  double in_backward = 0;       // Those of both kinds that backward reads.
  double largest_trained = 0;   // Of one bucket.
  double largest_gathered = 0;  // Of the trained and the frozen bucket of the same blocks.
};

BucketBytes CountBuckets(const Network& network, const Config& config, const MeshShape& shape, BlockRange blocks) {
  const int64_t bucket_bytes = std::llround(config.parallel().bucket_mib() * (1 << 20));
  BucketBytes sums;
  std::map<size_t, double> by_first_block;
  for (const BucketPlan& plan : PlanBuckets(network, blocks, bucket_bytes, shape.data, FreezingOf(config, network))) {
    const double bytes = 4 * static_cast<double>(plan.length);
    (plan.frozen ? sums.frozen : sums.trained) += bytes;
    if (plan.in_backward) sums.in_backward += bytes;
    if (!plan.frozen) sums.largest_trained = std::max(sums.largest_trained, bytes);
    by_first_block[plan.blocks.begin] += bytes;
    sums.largest_gathered = std::max(sums.largest_gathered, by_first_block[plan.blocks.begin]);
  }
  return sums;
}

// The most partial sums of train.bitwise that a rank holds between two micro-batches, in copies of all gradients.
double PartialSums(const std::vector<TreeRound>& rounds, int ranks) {
  double most = 0;
  uint64_t leaves = 0;
  for (const TreeRound& round : rounds) {
    most = std::max(most, std::log2(round.micro_batches) + static_cast<double>(std::popcount(leaves)) / ranks);
    leaves += round.ranks.size() * round.micro_batches;
  }
  return most;
}

MemoryEstimate PredictStage(const Network& network, const std::vector<BlockCost>& costs, const Config& config,
                            const MeshShape& shape, BlockRange blocks, int stage, bool casts) {
  const ParallelConfig& parallel = config.parallel();
  const BucketBytes bytes = CountBuckets(network, config, shape, blocks);
  const double whole = bytes.trained;
  const int zero = parallel.zero_stage();
  const bool bitwise = config.train().bitwise();
  const bool offloads = parallel.offload() != ParallelConfig::none;
  const double shard = whole / shape.shards;
  const double frozen_shard = bytes.frozen / shape.shards;
  const BatchShare share = ShareOfBatch(config, shape, 0);
  const int64_t micro_batch = MicroBatchSize(config, shape);
  const int64_t passes = std::ssize(share.micro_batches);
  const double slow_copies = config.ema().enabled() ? 3 : 2;

  MemoryEstimate estimate;
  const double weights = casts ? 0.5 : 1;             // What the network reads, as a share of fp32.
  const double masters = zero == 3 || casts ? 1 : 0;  // Otherwise they are a part of that, unless they are offloaded.
  estimate.state = (zero < 3 ? weights * (whole + bytes.frozen) : 0) + (zero < 2 && !bitwise ? whole : shard);
  const double optimizer = shard * slow_copies + (shard + frozen_shard) * (offloads ? 1 : masters);
  (parallel.offload() == ParallelConfig::disk ? estimate.disk : offloads ? estimate.host : estimate.state) += optimizer;
  // A block's fresh gradients, those that are on their way, and the weights of this bucket and the next.
  estimate.buffers = bytes.largest_trained * (weights + (zero > 0 || bitwise ? 2 : 0) + (zero >= 2 || bitwise ? 1 : 0));
  if (zero == 3) estimate.buffers += 2 * weights * bytes.largest_gathered;
  // The simulation has at most two rounds of one micro-batch, and keeps all state on the device.
  const double partial_sums = PartialSums(share.rounds, shape.data);
  const double simulated_sums = static_cast<double>(std::popcount<unsigned>(shape.data)) / shape.data;
  estimate.buffers += whole * partial_sums;
  estimate.later_sums = whole * std::max(partial_sums - simulated_sums, 0.0);
  if (offloads) estimate.unsimulated -= shard * slow_copies + (shard + frozen_shard) * masters;
  estimate.activations =
      Activations(costs, blocks, config, micro_batch, std::min<int64_t>(shape.stages - stage, passes));
  if (parallel.offload() != ParallelConfig::disk)
    estimate.saving = ((slow_copies + 1) * whole + bytes.frozen) / shape.data;

  const auto others = [](int ranks) { return (ranks - 1.0) / ranks; };
  const double wire = parallel.reduce_in_16_bits() ? 0.5 : 1;
  const double sums = zero >= 2 ? static_cast<double>(passes) : 1;
  // Only ZeRO-3 gathers frozen weights in a step.
  const double gathered =
      weights * (zero == 3 ? static_cast<double>(passes) * (whole + bytes.frozen + bytes.in_backward) : whole);
  const double between_replicas = shard * others(shape.data / shape.shards);
  const double gradients =
      bitwise ? others(shape.data) * static_cast<double>(share.rounds.size()) * whole + between_replicas
              : wire * (others(shape.shards) * sums * whole + 2 * between_replicas);
  estimate.sent = gradients + others(shape.shards) * gathered;
  estimate.sent +=
      static_cast<double>(passes) * (BytesAcross(network, costs, blocks.begin, micro_batch, /*gradients=*/true) +
                                     BytesAcross(network, costs, blocks.end, micro_batch, /*gradients=*/false));
  return estimate;
}

}  // namespace

MemoryEstimate Predict(const Network& network, const std::vector<BlockCost>& costs, const Config& config,
                       const MeshShape& shape, bool casts) {
  const std::vector<BlockRange> stages = CutStages(costs, shape.stages, MicroBatchSize(config, shape));
  MemoryEstimate worst;
  for (int stage = 0; stage < shape.stages; ++stage)
    worst = std::ranges::max(worst, PredictStage(network, costs, config, shape, stages[stage], stage, casts), {},
                             &MemoryEstimate::device);
  return worst;
}

GpuMemoryEstimator::GpuMemoryEstimator(const Task& task, int ranks, std::function<Encoder()> make_encoder)
    : task_(task),
      ranks_(ranks),
      make_encoder_(std::move(make_encoder)),
      precision_(GpuPrecision(task.config.train())),
      costs_(MeasureBlocks(task, {MetaGpu(), precision_})) {}

MemoryEstimate GpuMemoryEstimator::ByArithmetic(const Config& config, const MeshShape& shape) const {
  const bool casts = precision_ != at::kFloat && config.train().kernels() != TrainConfig::plain;
  return Predict(task_.network, costs_, config, shape, casts);
}

MemoryEstimate GpuMemoryEstimator::Of(const Config& config) const {
  const MeshShape shape = MeshShape::Of(config, ranks_).value();
  MemoryEstimate estimate = ByArithmetic(config, shape);
  const auto simulated = static_cast<double>(SimulateGpuPeak(task_, config, shape, precision_, make_encoder_));
  // For a loss that couples samples, the simulation has all micro-batches.
  const double peak = simulated + estimate.unsimulated + (task_.objective->couples_samples() ? 0 : estimate.later_sums);
  estimate.buffers = std::min(estimate.buffers, peak - estimate.state);
  estimate.activations = peak - estimate.state - estimate.buffers;
  return estimate;
}

std::optional<std::pair<Config, MemoryEstimate>> GpuMemoryEstimator::LightestFit(double bytes) const {
  Config config = task_.config;
  if (config.train().global_batch_size() < ranks_) return std::nullopt;
  const int share = (config.train().global_batch_size() - 1) / ranks_ + 1;
  std::set<std::string> too_large;  // The search meets some layouts twice.
  ParallelConfig& parallel = *config.mutable_parallel();
  parallel.clear_pipeline_stages();
  parallel.clear_shard_ranks();
  parallel.clear_offload_dir();
  // Smaller micro-batches cost little until they are very small. Then each switch costs more than the one before.
  for (const int least : {std::min(share, 8), 1}) {
    for (const auto& [zero, recompute, offload] : {std::tuple{0, false, false},
                                                   {1, false, false},
                                                   {2, false, false},
                                                   {3, false, false},
                                                   {1, true, false},
                                                   {3, true, false},
                                                   {2, true, true},
                                                   {3, true, true}}) {
      parallel.set_zero_stage(ranks_ == 1 && !offload ? 0 : zero);
      parallel.set_recompute(recompute);
      parallel.set_offload(offload ? ParallelConfig::cpu : ParallelConfig::none);
      if (offload && least > 1) continue;
      for (int micro_batch = share; micro_batch >= least; micro_batch /= 2) {
        if (!config.train().bitwise()) config.mutable_train()->set_micro_batch_size(micro_batch);
        const absl::StatusOr<MeshShape> shape = MeshShape::Of(config, ranks_);
        if (!shape.ok()) continue;
        // The arithmetic is too low, and far quicker than a simulation.
        const MemoryEstimate rough = ByArithmetic(config, *shape);
        if (rough.state + rough.activations > bytes) continue;
        if (!too_large.insert(config.SerializeAsString()).second) continue;
        if (const MemoryEstimate estimate = Of(config); estimate.device() <= bytes) return std::pair(config, estimate);
      }
    }
  }
  return std::nullopt;
}

}  // namespace dalle2
