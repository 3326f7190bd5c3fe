// The captions in a Hugging Face image folder's metadata.csv, metadata.jsonl or metadata.parquet.
#pragma once

#include <functional>
#include <string_view>

#include "absl/status/statusor.h"
#include "dalle2/data/layout.h"

namespace dalle2 {

bool IsMetadataName(std::string_view name);

// Calls `visit` for each row. `file` is relative to the table's folder, with forward slashes. An error names the line.
absl::Status ReadMetadataTable(const Url& url, const DataContext& context,
                               const std::function<void(std::string_view file, std::string_view caption)>& visit);

}  // namespace dalle2
