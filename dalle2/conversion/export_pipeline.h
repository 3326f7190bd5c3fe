// `convert export --format=diffusers`: writes a model with its frozen encoders, as a folder that diffusers'
// DiffusionPipeline.from_pretrained loads.
#pragma once

#include <string>

#include "absl/status/status.h"
#include "dalle2/io/file.h"

namespace dalle2 {

// `checkpoints` is a list as FindCheckpoints takes it. `out` must be new or empty, and it appears whole or not at all.
absl::Status ExportPipeline(const std::string& checkpoints, const Path& out, bool averaged);

}  // namespace dalle2
