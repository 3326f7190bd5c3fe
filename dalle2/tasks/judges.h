// Finds and loads the networks that the evaluate section needs.
#pragma once

#include <vector>

#include "absl/status/statusor.h"
#include "dalle2/config/config.pb.h"
#include "dalle2/io/file.h"
#include "dalle2/metrics/judge.h"

namespace dalle2 {

// Only downloads those that are not here yet. Returns where all are.
absl::StatusOr<std::vector<Path>> FetchJudges(const Config& config, const Path& run_folder);

absl::StatusOr<Judge> LoadJudge(const Config& config, const Path& run_folder);

}  // namespace dalle2
