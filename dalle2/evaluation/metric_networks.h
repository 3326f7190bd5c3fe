// Finds and loads the networks that the evaluate section needs.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "dalle2/config/config.pb.h"
#include "dalle2/io/file.h"
#include "dalle2/metrics/feature_extractor.h"

namespace dalle2 {

// Only downloads those that are not here yet. Returns where all are.
absl::StatusOr<std::vector<Path>> FetchMetricNetworks(const Config& config, const Path& run_folder);

// The name of the network behind each metric that is configured. Values from other networks cannot be compared.
std::map<std::string, std::string> NetworksOfMetrics(const Config& config);

absl::StatusOr<FeatureExtractor> LoadMetricNetworks(const Config& config, const Path& run_folder);

}  // namespace dalle2
