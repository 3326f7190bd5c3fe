// Finds and loads the networks that the evaluate section needs.
#pragma once

#include <vector>

#include "absl/status/statusor.h"
#include "dalle2/config/config.pb.h"
#include "dalle2/io/file.h"
#include "dalle2/metrics/feature_extractor.h"

namespace dalle2 {

// Only downloads those that are not here yet. Returns where all are.
absl::StatusOr<std::vector<Path>> FetchMetricNetworks(const Config& config, const Path& run_folder);

absl::StatusOr<FeatureExtractor> LoadMetricNetworks(const Config& config, const Path& run_folder);

}  // namespace dalle2
