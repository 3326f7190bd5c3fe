// Decodes the sample that a lane picked into its row of a batch.
//
// An image that fails to decode gives its slot to a sample from the far side of its window. Closing the gap instead
// would move all later samples, and each rank would have to decode the other ranks' images to know its own.
#pragma once

#include <cstdint>
#include <optional>

#include "absl/status/statusor.h"
#include "dalle2/base/torch.h"
#include "dalle2/data/loader/lane.h"

namespace dalle2 {

struct Slot {
  const LanePlan* plan;
  Lane::Pick pick;
  int64_t ordinal;  // Among all samples of the run.
  int64_t row;
  std::optional<uint64_t> augment_seed;
  int bucket;  // If the plan has buckets.
};

// What a slot adds to its Batch.
struct FilledSlot {
  SkipCount skips;
  double cropped = 0;
  bool is_repeat = false;
};

absl::StatusOr<FilledSlot> FillSlot(const Slot& slot, const TensorMap& batch);

}  // namespace dalle2
