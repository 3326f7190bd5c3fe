// A collection as the trainer sees it: split three ways, mixed by weight and read in lanes.
#pragma once

#include <memory>

#include "absl/status/statusor.h"
#include "dalle2/data/collection.h"
#include "dalle2/data/source.h"

namespace dalle2 {

absl::StatusOr<std::unique_ptr<Dataset>> MakeDataset(Collection collection, uint64_t seed);

}  // namespace dalle2
