// What moving a prior's weights and a decoder's between DALLE2-pytorch and our checkpoints has in common.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "dalle2/base/torch.h"
#include "dalle2/compat/torch_file.h"
#include "dalle2/config/config.pb.h"

namespace dalle2 {

using Shapes = std::map<std::string, std::vector<int64_t>>;

// What that must know of one of our networks.
struct ModelLayout {
  Config config;  // With the model's defaults written out.
  Shapes shapes;
  std::vector<double> alpha_bar;  // The noise schedule.
};

struct Imported {
  int64_t step = 0;
  TensorMap state;  // weights/, ema/, adam_m/, adam_v/ and trainer/updates. They may be views of the file.
  std::vector<std::string> notes;
};

// Where a file of Python's keeps one network.
struct PythonNames {
  std::string prefix;      // In `model`.
  std::string ema_prefix;  // In `ema`.
  std::string schedule;    // The NoiseScheduler's prefix.
  std::string optimizer;
  std::string steps;
  int64_t stage = 0;  // Its place in `steps`.
  Shapes unused;      // Parameters that only Python has. One that layers share is named once.
};

// Takes what a trainer's `save` wrote, or a bare state_dict.
absl::StatusOr<Imported> ImportNetwork(const TorchFile& file, const ModelLayout& layout, const PythonNames& names);

// Adds a NoiseScheduler's buffers, which Python stores beside the weights.
void AddSchedule(const std::string& prefix, const DiffusionConfig& config, const std::vector<double>& alpha_bar,
                 TensorMap& state);

}  // namespace dalle2
