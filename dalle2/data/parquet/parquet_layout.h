// Parquet files with the images inside, as Hugging Face's `datasets` and img2dataset write them. A shard is a row
// group.
#pragma once

#include <memory>

#include "absl/status/statusor.h"
#include "dalle2/data/layout.h"

namespace dalle2 {

// Whether the file has a column of images. A file that is not Parquet has none.
absl::StatusOr<bool> HoldsImages(const Url& file, const DataContext& context);

absl::StatusOr<std::unique_ptr<Layout>> OpenParquetLayout(const DataConfig::Source& source, const SampleSpec& wanted,
                                                          const DataContext& context);

}  // namespace dalle2
