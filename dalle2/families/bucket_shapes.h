// What data.buckets asks of a model.
#pragma once

#include "absl/status/status.h"
#include "dalle2/families/family.h"

namespace dalle2 {

// Checks that the model can train on every bucket. The task's blank_batch then has the size of the largest, so that
// plans for memory hold for every step. Without buckets it does nothing.
absl::Status FitTaskToBuckets(const Family& family, Task& task);

// An error if a bucket has a side below `pixels`, which the config's `key` needs.
absl::Status CheckShortestSide(const DataConfig& data, int64_t pixels, std::string_view key);

}  // namespace dalle2
