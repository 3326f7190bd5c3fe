#pragma once

#include "absl/status/statusor.h"
#include "dalle2/config/config.pb.h"

namespace dalle2 {

// Prints a stage's size, and the memory and traffic of each of `ranks`. With `device_gib`, also a layout that fits
// that.
absl::Status DryRun(const Recipe::Stage& stage, int ranks, double device_gib);

}  // namespace dalle2
