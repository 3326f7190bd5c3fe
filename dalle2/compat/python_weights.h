// What moving weights between the Python trainers and our checkpoints has in common.
#pragma once

#include <functional>
#include <map>
#include <set>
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

// A float32 tensor that is read each time that it is needed, so that a file may be larger than the memory.
using LazyTensor = std::function<absl::StatusOr<at::Tensor>()>;

// A checkpoint's weights/, ema/, adam_m/, adam_v/ and trainer/updates, each in one of the two maps.
struct Imported {
  int64_t step = 0;
  TensorMap state;
  std::map<std::string, LazyTensor> in_file;  // The file must outlive them.
  std::vector<std::string> notes;
};

// Where a file of Python's keeps one network.
struct PythonNames {
  std::string prefix;      // In `model`.
  std::string ema_prefix;  // In `ema`.
  std::string schedule;    // The NoiseScheduler's prefix.
  std::string optimizer;
  std::string steps;            // Empty if only the optimizer counts them.
  int64_t stage = 0;            // Its place in `steps`.
  Shapes unused;                // Parameters that only Python has. One that layers share is named once.
  std::string model = "model";  // The key of the state_dict.
  std::function<bool(std::string_view)> ignores = [](std::string_view) { return false; };  // Keys that are not trained.
  // Python's name for one of our parameters, or for one of `unused`.
  std::function<std::string(const std::string&)> key = std::identity();
  std::set<std::string> absent;  // Parameters that only we have. They start as zeros.
};

// The state_dict in what a trainer's `save` wrote, or else the root itself.
const Pickled& StateDictOf(const TorchFile& file, std::string_view key = "model");

// Checks every name and shape against the layout, and reads only the smallest tensors.
absl::StatusOr<Imported> ImportNetwork(const TorchFile& file, const ModelLayout& layout, const PythonNames& names);

// Whether ImportNetwork gave this error after it had found a place for each of the file's keys.
bool NamesFit(const absl::Status& error);

// Adds a NoiseScheduler's buffers, which Python stores beside the weights.
void AddSchedule(const std::string& prefix, const DiffusionConfig& config, const std::vector<double>& alpha_bar,
                 TensorMap& state);

}  // namespace dalle2
