// `convert shards`: any source as WebDataset tars, named and keyed as img2dataset does it.
#pragma once

#include "absl/status/statusor.h"
#include "dalle2/data/collection.h"

namespace dalle2 {

struct Packing {
  Path folder;
  int64_t shard_samples = 10000;  // At most 10,000. A shard also ends at 512 MiB.
  int shorter_side = 0;           // If not 0, larger images are shrunk to it and stored as JPEG.
  int threads = 1;
};

// Returns the number of samples. The collection's log then has what was skipped.
absl::StatusOr<int64_t> PackShards(const Collection& collection, const Packing& packing);

}  // namespace dalle2
