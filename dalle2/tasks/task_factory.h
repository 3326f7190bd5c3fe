// From a config to the Task of its model family.
#pragma once

#include "absl/status/statusor.h"
#include "dalle2/base/torch.h"
#include "dalle2/config/config.pb.h"
#include "dalle2/training/task.h"

namespace dalle2 {

// Checks the whole config, and touches neither data nor weights.
absl::StatusOr<Task> MakeTask(const Config& config, at::Device device);

// Whether the data of this data.url is written into the run's folder when the run starts.
bool IsBuiltInData(std::string_view url);

}  // namespace dalle2
