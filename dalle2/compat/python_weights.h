// What moving weights between the Python trainers and our checkpoints has in common.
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
  std::vector<double> alpha_bar;               // The noise schedule, if Python stores it.
  std::map<std::string, std::string> aliases;  // Further names of shared parameters, with their own.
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
  std::string steps;  // Empty if only the optimizer counts them.
  int64_t stage = 0;  // Its place in `steps`.
  Shapes unused;      // Parameters that only Python has. One that layers share is named once.
  std::string project = "DALLE2-pytorch";
  std::string version = "1.15.6";
  std::string model = "model";                                                             // The key of the state_dict.
  std::function<bool(std::string_view)> ignores = [](std::string_view) { return false; };  // Keys that are not trained.
};

// Takes what a trainer's `save` wrote, or a bare state_dict.
absl::StatusOr<Imported> ImportNetwork(const TorchFile& file, const ModelLayout& layout, const PythonNames& names);

// Adds a NoiseScheduler's buffers, which Python stores beside the weights.
void AddSchedule(const std::string& prefix, const DiffusionConfig& config, const std::vector<double>& alpha_bar,
                 TensorMap& state);

}  // namespace dalle2
