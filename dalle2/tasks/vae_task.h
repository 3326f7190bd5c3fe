// Training a discrete VAE.
#pragma once

#include "absl/status/statusor.h"
#include "dalle2/data/layout.h"
#include "dalle2/training/task.h"

namespace dalle2 {

SampleSpec SpecOf(const VaeConfig& config);

absl::StatusOr<Task> MakeVaeTask(const Config& config, at::Device device);

}  // namespace dalle2
