// What a run finds out about one data source when it starts: whether it has changed, and the samples of its shards.
#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "dalle2/data/layout.h"

namespace dalle2 {

// Stamps each part. If all fit into data.max_counted_gib, it also reads them, for their digests and their samples.
absl::StatusOr<DataIdentity::Source> TakeCensus(const Layout& layout, const std::string& location,
                                                const DataContext& context);

// Describes each change since `saved`. If there is none, `saved` gets the present stamps and location.
absl::StatusOr<std::vector<std::string>> ChangesSinceCensus(const Layout& layout, const std::string& location,
                                                            const DataContext& context, DataIdentity::Source& saved);

}  // namespace dalle2
