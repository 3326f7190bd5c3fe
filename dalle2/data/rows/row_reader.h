// Reads a range of rows from the files of one number in a folder of embeddings.
#pragma once

#include <memory>
#include <optional>

#include "absl/status/statusor.h"
#include "dalle2/data/layout.h"
#include "dalle2/data/splits.h"

namespace dalle2 {

struct RowFiles {
  int64_t number = 0;
  Url image;
  Url text;  // These two are empty if they are not needed.
  Url metadata;
  int64_t rows = 0;
  RowSplits splits;
  std::optional<uint64_t> selection;  // HashOfSelection, if there is a filter.
};

// An error unless the file at `url`, which has `rows` rows, has as many as the image embeddings.
absl::Status CheckSameRows(const RowFiles& files, const Url& url, int64_t rows);

// It also checks that the files go together. `files`, `plan` and `context` must outlive the result.
absl::StatusOr<std::unique_ptr<ShardReader>> ReadRows(const RowFiles& files, const Shard& shard, int64_t position,
                                                      const ReadPlan& plan, const DataContext& context);

}  // namespace dalle2
