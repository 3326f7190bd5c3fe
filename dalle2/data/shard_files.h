// Finds the files of a data set that is stored in tars or in Parquet files.
#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "dalle2/data/layout.h"

namespace dalle2 {

struct ShardFile {
  Url url;
  // As in Shard.
  uint64_t id = 0;
  uint64_t split_id = 0;
};

// `convert shards` keeps a file of this name in its folder until it has finished.
inline constexpr std::string_view kUnfinishedName = "dalle2_unfinished.txt";

enum class ShardFormat { kTar, kParquet };

// `typed` is a folder, a pattern or a text file with a shard on each line, or several of those with :: between them.
absl::StatusOr<std::vector<ShardFile>> ListShardFiles(std::string_view typed, ShardFormat format,
                                                      const DataContext& context);

// An error, unless data.skip_missing_shards is set. `cure` comes before the advice to set that key.
absl::Status ReportMissing(std::string_view fault, std::string_view cure, const DataContext& context);

}  // namespace dalle2
