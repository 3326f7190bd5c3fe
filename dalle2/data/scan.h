// Reads a shard once, in order, for the commands that go through a data set without training.
#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "absl/status/statusor.h"
#include "dalle2/data/sample.h"

namespace dalle2 {

struct Scanned {
  TensorMap batch;
  std::vector<SampleFacts> facts;  // Of each row.
};

// Calls `visit` with up to `most` records at a time. absl::CancelledError from it ends the scan, and is returned.
absl::Status ScanRecords(const Layout& layout, const Shard& shard, int64_t most,
                         const std::function<absl::Status(const std::vector<Record>&)>& visit);

// The usable ones of `records`, decoded on `threads`. With a seed they are augmented. The images are
// square, unless there is a `size`.
absl::StatusOr<Scanned> Decode(const std::vector<Record>& records, const ReadPlan& plan, const DataContext& context,
                               std::optional<uint64_t> seed, int threads, std::optional<Bucket> size = std::nullopt);

}  // namespace dalle2
