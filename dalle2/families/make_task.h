// From a config to the Task of its model family.
#pragma once

#include "absl/status/statusor.h"
#include "dalle2/compat/python_weights.h"
#include "dalle2/config/config.pb.h"
#include "dalle2/training/task.h"

namespace dalle2 {

// Checks the whole config, and touches neither data nor weights.
absl::StatusOr<Task> MakeTask(const Config& config, at::Device device);

// For moving weights in or out.
absl::StatusOr<ModelLayout> LayOut(const Config& config);

}  // namespace dalle2
