// One page for several runs: a summary of each, the keys in which they differ, overlaid curves, and grids side by side.
// Like the report, it needs no server and no network, and is made of the run folders' files alone.
#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "dalle2/io/file.h"

namespace dalle2 {

absl::StatusOr<std::string> ComparisonHtml(const std::vector<Path>& run_folders);

}  // namespace dalle2
