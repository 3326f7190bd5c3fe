// train.init_from: the weights that a fine-tuning run starts from.
#pragma once

#include "absl/status/status.h"
#include "dalle2/checkpoint/checkpoint.h"
#include "dalle2/distributed/comm/communicator.h"
#include "dalle2/nn/network.h"

namespace dalle2 {

// Whether the network can start from this checkpoint, by its manifest alone. It logs the parameters that would be left
// out, on both sides.
absl::Status CheckInitialWeights(const Config& config, const Network& network, const Path& checkpoint);

// Logs the keys of the model's section that differ from those of train.init_from's run, other than the sampler's. The
// weights may fit although they were trained for something else, such as another diffusion prediction.
void LogChangesFromBase(const Config& config, const Path& run_folder);

// Fills this rank's pieces of the weights. With train.init_partial, it leaves alone those that the checkpoint lacks.
// All ranks call it.
absl::Status LoadWeights(Communicator& group, const Config& config, const Network& network,
                         const Path& run_or_checkpoint, Pieces weights);

}  // namespace dalle2
