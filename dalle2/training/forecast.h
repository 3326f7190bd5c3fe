// `--dry_run`: a rank's memory and traffic under a layout, and the lightest layout that fits a device.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "dalle2/distributed/mesh.h"
#include "dalle2/training/block_costs.h"

namespace dalle2 {

// Bytes, on the rank that needs most of its device.
struct Forecast {
  double state = 0;        // Weights, gradients, moments and EMA.
  double buffers = 0;      // For what is gathered or sent.
  double activations = 0;  // With those of a block's backward.
  double host = 0;         // Offloaded state.
  double disk = 0;
  double saving = 0;  // On the host, while a checkpoint is written.
  double sent = 0;    // In a step.

  double device() const { return state + buffers + activations; }
};

// The config must have its global batch size.
Forecast Predict(const Network& network, const std::vector<BlockCost>& costs, const Config& config,
                 const MeshShape& shape);

// The overrides of the layout that fits `bytes` and costs least speed, or nothing if none does.
std::optional<std::string> LightestFit(const Network& network, const std::vector<BlockCost>& costs, Config config,
                                       int ranks, double bytes);

}  // namespace dalle2
