// `convert export`: writes checkpoints as the Python trainers' models load them, with the config that builds the model.
#pragma once

#include <string>

#include "absl/status/status.h"
#include "dalle2/io/file.h"

namespace dalle2 {

struct ExportOptions {
  bool averaged = true;
  bool with_clip = false;  // Add the frozen CLIP, as Python's model holds it if its config has one.
  bool force = false;      // Also write a model that Python cannot load, or with which it computes something else.
};

// `checkpoints` is a list as FindCheckpoints takes it: a cascade's stages, a prior, a VAE or a CLIP.
absl::Status ExportWeights(const std::string& checkpoints, const Path& out, const ExportOptions& options);

}  // namespace dalle2
