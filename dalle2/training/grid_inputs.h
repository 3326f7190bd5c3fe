// Reading and sharing the few samples that a run's grids are generated from.
#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "dalle2/training/task.h"

namespace dalle2 {

absl::StatusOr<TensorMap> FirstBatch(const Dataset& data, const Reading& reading);

// For a model that reads no captions: those of `images`, which are the first batch of `reading`. None if the data has
// none.
absl::StatusOr<std::vector<std::string>> FindCaptions(const TrainingData& data, const Reading& reading,
                                                      const at::Tensor& images);

// Rank 0's batch, which is on the host, on all ranks.
TensorMap BroadcastBatch(Communicator& group, const TensorMap& batch);

}  // namespace dalle2
