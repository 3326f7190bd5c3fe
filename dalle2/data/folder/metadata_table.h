// A Hugging Face image folder's metadata.csv, metadata.jsonl or metadata.parquet: its captions, and its other fields.
#pragma once

#include <functional>
#include <string_view>

#include "absl/status/statusor.h"
#include "dalle2/data/layout.h"

namespace dalle2 {

bool IsMetadataName(std::string_view name);

// Calls `visit` for each row. `file` is relative to the table's folder, with forward slashes. An error names the line.
// A table that holds only numbers beside the files' names has no captions: it visits no row of that, and returns false.
absl::StatusOr<bool> ReadMetadataTable(
    const Url& url, const DataContext& context,
    const std::function<void(std::string_view file, std::string_view caption)>& visit);

// The same for the other fields of each row.
absl::Status ReadMetadataFields(const Url& url, const DataContext& context,
                                const std::function<void(std::string_view file, const SampleMetadata&)>& visit);

}  // namespace dalle2
