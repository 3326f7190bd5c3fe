// How a family turns on REPA. It also sets ModelInputs::repa, so that its batches have DINOv2's features.
#pragma once

#include "absl/status/status.h"
#include "dalle2/model/repa/repa.h"
#include "dalle2/training/task.h"

namespace dalle2 {

// Gives a task that is otherwise complete the head and the loss. The family's Generator has neither.
void AddRepa(const RepaConfig& repa, const HiddenLayer& hidden, Task& task);

// The same at the middle of a U-Net, whose last block there is "mid_block2". `section` is the model's, for messages.
absl::Status AddRepaToUnet(std::string_view section, const RepaConfig& repa, int64_t width, bool trains_on_crops,
                           Task& task);

// The config of the model alone, as it is sampled and exported.
Config WithoutRepa(Config config);

}  // namespace dalle2
