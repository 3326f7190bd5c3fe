// Connects a model to its data, its frozen encoders and the networks of its metrics.
#pragma once

#include <memory>

#include "absl/status/status.h"
#include "dalle2/families/family.h"

namespace dalle2 {

// Checks the data section, and sets the task's prepare_data and open_data, and its blank_batch if it has none.
absl::Status AddTrainingData(const std::shared_ptr<const Family>& family, Task& task);

}  // namespace dalle2
