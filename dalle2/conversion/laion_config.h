// The inference config of LAION's dalle2-laion: which files hold a prior and the U-Nets of a decoder, and how they are
// sampled. This reads the JSON only. laion_files.h fetches the files, and laion.h makes a recipe of them.
#pragma once

#include <algorithm>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "dalle2/io/transport/url.h"

namespace dalle2 {

// The name on the hub that stands for the config of LAION's published prior, decoder and upsampler.
inline constexpr std::string_view kLaionName = "laion/DALLE2-PyTorch";

// A load_model_from or a load_config_from.
struct LaionFile {
  std::string key;  // Its place in the config, for messages.
  Url url;          // Local, or http(s).
  Url checksum;     // Text that changes when the file does. It may be empty.
  Path copy;        // Where dalle2-laion keeps its download. Empty if there is no cache_dir.
};

// A network that is taken from a source, and becomes a stage of the recipe.
struct LaionStage {
  int64_t unet_number = 0;  // From 1, in its source and in the recipe alike. 0 for the prior.
  double cond_scale = 1;
  std::optional<int64_t> steps = {};

  std::string name() const;
  // Among the networks of its source, from 0.
  int64_t place() const { return std::max<int64_t>(unet_number - 1, 0); }
};

// One file of weights.
struct LaionSource {
  std::string key;
  LaionFile model;
  std::optional<LaionFile> config;  // The training config, for a file that does not hold its own.
  std::vector<LaionStage> stages;

  bool is_prior() const { return stages[0].unet_number == 0; }
};

struct LaionConfig {
  // Adds a line to `notes` for each key that has no effect.
  static absl::StatusOr<LaionConfig> Parse(std::string_view json, std::vector<std::string>& notes);
  // What kLaionName stands for.
  static LaionConfig Published();

  std::vector<LaionSource> sources;
  std::string clip;  // For encoder.clip. Empty if the config names none.
};

}  // namespace dalle2
