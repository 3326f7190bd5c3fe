#pragma once

#include "absl/status/statusor.h"
#include "dalle2/config/config.pb.h"
#include "dalle2/training/run_options.h"

namespace dalle2 {

// Prints the size of one of the recipe's stages, and the memory and traffic of each of `ranks`. With `device_gib`, it
// also prints a layout that fits such a device, and that layout's figures.
absl::Status DryRun(const Recipe& recipe, const Recipe::Stage& stage, RunOptions options, int ranks, double device_gib);

// Prints the names and shapes of the stage's parameters, and which are frozen or in an optimizer group.
absl::Status PrintParameters(const Recipe::Stage& stage);

}  // namespace dalle2
