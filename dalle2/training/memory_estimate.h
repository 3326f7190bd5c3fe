// `--dry_run`: a rank's memory and traffic under a layout, and the lightest layout that fits a device.
#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "dalle2/distributed/parallel/mesh.h"
#include "dalle2/training/block_costs.h"

namespace dalle2 {

// Bytes, on the rank that needs most of its device.
struct MemoryEstimate {
  double state = 0;        // Weights, gradients, moments and EMA.
  double buffers = 0;      // For what is gathered or sent.
  double activations = 0;  // With those of a block's backward.
  double host = 0;         // Offloaded state.
  double disk = 0;
  double saving = 0;       // On the host, while a checkpoint is written.
  double sent = 0;         // In a step.
  double unsimulated = 0;  // What SimulateGpuPeak must be corrected by. It may be negative.
  double later_sums = 0;   // The partial sums of train.bitwise, beyond those that two micro-batches leave.

  double device() const { return state + buffers + activations; }
};

// By arithmetic on the blocks' costs. The config must have its global batch size. With `casts`, the network reads
// 16-bit copies of the weights: see CastWeights.
MemoryEstimate Predict(const Network& network, const std::vector<BlockCost>& costs, const Config& config,
                       const MeshShape& shape, bool casts = false);

// Estimates for a GPU, of one task under any layout.
class GpuMemoryEstimator {
 public:
  // The task must outlive it. SimulateGpuPeak says what `make_encoder` is.
  GpuMemoryEstimator(const Task& task, int ranks, std::function<Encoder()> make_encoder);

  at::ScalarType precision() const { return precision_; }
  const std::vector<BlockCost>& costs() const { return costs_; }

  // Its device() is the simulated peak with a margin. `activations` is all of that beyond the state and the buffers.
  MemoryEstimate Of(const Config& config) const;

  // The task's config with the layout that fits `bytes` and costs least speed, or nothing if none does.
  std::optional<std::pair<Config, MemoryEstimate>> LightestFit(double bytes) const;

 private:
  MemoryEstimate ByArithmetic(const Config& config, const MeshShape& shape) const;

  const Task& task_;
  int ranks_;
  std::function<Encoder()> make_encoder_;
  at::ScalarType precision_;
  std::vector<BlockCost> costs_;
};

}  // namespace dalle2
