// `convert import` and `convert export`.
#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "dalle2/compat/torch_file.h"
#include "dalle2/config/config.pb.h"
#include "dalle2/io/file.h"

namespace dalle2 {

// Makes a run of each stage that the file holds: the U-Nets of a decoder, or a prior.
absl::Status ImportWeights(const Path& from, const TorchFile& file, const Recipe& recipe, const Path& out);

struct ExportOptions {
  bool averaged = true;
  bool with_clip = false;  // Add the frozen CLIP, as Python's model holds it if its config has one.
};

// `checkpoints` is a list as FindCheckpoints takes it: a cascade's stages, a prior or a CLIP.
absl::Status ExportWeights(const std::string& checkpoints, const Path& out, const ExportOptions& options);

}  // namespace dalle2
