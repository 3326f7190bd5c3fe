// Saving and resuming, as things that all ranks do together.
#pragma once

#include <optional>

#include "absl/status/statusor.h"
#include "dalle2/base/torch.h"
#include "dalle2/checkpoint/history.h"
#include "dalle2/config/checkpoint.pb.h"
#include "dalle2/distributed/communicator.h"

namespace dalle2 {

// Each rank writes a share of `state`, and adds the lanes in its own manifest's cursor. Rank 0 commits, then prunes.
absl::Status SaveSnapshot(Communicator& group, const CheckpointHistory& history, const Manifest& manifest,
                          const TensorMap& state);

// Fills `state` from the newest checkpoint that is whole, and sets newer, damaged ones aside. Returns nothing if there
// is no checkpoint, and an error if all are damaged.
absl::StatusOr<std::optional<Manifest>> LoadSnapshot(Communicator& group, const CheckpointHistory& history,
                                                     const TensorMap& state);

// Fills a network's weights from another run's checkpoint, as train.init_from asks.
absl::Status LoadWeights(Communicator& group, const Path& run_or_checkpoint, const TensorMap& weights);

}  // namespace dalle2
