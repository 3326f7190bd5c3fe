// train.init_from: the weights that a fine-tuning run starts from.
#pragma once

#include "absl/status/status.h"
#include "dalle2/checkpoint/checkpoint.h"
#include "dalle2/distributed/comm/communicator.h"

namespace dalle2 {

// Fills this rank's pieces of the weights. All ranks call it.
absl::Status LoadWeights(Communicator& group, const TrainConfig& config, const Path& run_or_checkpoint,
                         const Pieces& weights);

}  // namespace dalle2
