// Pairs a data set's tars with the embedding files that go with them.
#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "dalle2/data/layout.h"
#include "dalle2/data/rows/keyed_rows.h"
#include "dalle2/data/shard_files.h"

namespace dalle2 {

struct TarFiles {
  ShardFile tar;
  // Empty if not needed, or if the embeddings are in the tar.
  Url image_embeddings;
  Url text_embeddings;
  // `embed` wrote those files, so each row is known to be at its key's place.
  bool rows_are_ours = false;
  std::shared_ptr<const KeyedRows> keyed;  // In place of image_embeddings.
};

// Pairs the tars with the files in the folder `typed`, or else with those beside them. Returns whether there are any.
absl::StatusOr<bool> AttachEmbeddings(const std::string& typed, bool text, const DataContext& context,
                                      std::vector<TarFiles>& tars);

}  // namespace dalle2
