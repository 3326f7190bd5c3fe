// DALL-E 2's diffusion prior.
#pragma once

#include "absl/status/statusor.h"
#include "dalle2/data/layout.h"
#include "dalle2/training/task.h"

namespace dalle2 {

SampleSpec SpecOf(const PriorConfig& config);

absl::StatusOr<Task> MakePriorTask(const Config& config, at::Device device);

}  // namespace dalle2
