// DALL-E 1's transformer.
#pragma once

#include "absl/status/statusor.h"
#include "dalle2/data/layout.h"
#include "dalle2/training/task.h"

namespace dalle2 {

SampleSpec SpecOf(const DalleConfig& config, const DataConfig& data);

absl::StatusOr<Task> MakeDalleTask(const Config& config, at::Device device);

// The rotary table that Python stores beside the weights, if there is one.
TensorMap DalleBuffers(const DalleConfig& resolved);

}  // namespace dalle2
