// The metadata of rows of embeddings. They have no images, so the columns of their Parquet files give the sizes too.
#pragma once

#include <vector>

#include "absl/status/status.h"
#include "dalle2/data/rows/row_reader.h"

namespace dalle2 {

// Takes the rows that fail data.filter out of each file's splits.
absl::Status SelectRows(const DataConfig::Source& source, const DataContext& context, std::vector<RowFiles>& files);

}  // namespace dalle2
