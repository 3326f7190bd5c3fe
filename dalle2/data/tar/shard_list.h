// Finds a data set's tars, and the embedding files that go with them.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "dalle2/data/layout.h"
#include "dalle2/data/rows/keyed_rows.h"

namespace dalle2 {

struct TarFiles {
  Url tar;

  uint64_t id = 0;
  // Empty if not needed, or if the embeddings are in the tar.
  Url image_embeddings;
  Url text_embeddings;
  std::shared_ptr<const KeyedRows> keyed;  // In place of image_embeddings.
};

// `typed` is a folder, a pattern or a text file with a shard on each line, or several of those with :: between them.
absl::StatusOr<std::vector<TarFiles>> ListTars(std::string_view typed, const DataContext& context);

// Pairs the tars with the files in the folder `typed`, or else with those beside them. Returns whether there are any.
absl::StatusOr<bool> AttachEmbeddings(const std::string& typed, bool text, const DataContext& context,
                                      std::vector<TarFiles>& tars);

}  // namespace dalle2
