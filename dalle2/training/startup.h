// What the ranks settle together before the first step: the folder, the config, the data, and the run's length.
#pragma once

#include <optional>

#include "absl/status/statusor.h"
#include "dalle2/checkpoint/mirror.h"
#include "dalle2/data/source.h"
#include "dalle2/distributed/job.h"
#include "dalle2/training/phase.h"
#include "dalle2/training/plan.h"
#include "dalle2/training/run_folder.h"
#include "dalle2/training/run_options.h"
#include "dalle2/training/task.h"

namespace dalle2 {

// Only rank 0 has these.
struct Claim {
  std::optional<RunFolderLock> lock;
  std::optional<Mirror> mirror;
};

// Rank 0 locks the folder, fills it from --from or checkpoint.mirror_url, and checks the config against the earlier
// run's. All ranks then take its config, with the global batch size filled in.
absl::Status ClaimFolder(const Job& job, const RunOptions& options, Config& config, Claim& claim);

// Finds the phase that the run is in, and opens its data. The task's config becomes that phase's. `last_config` is the
// one that ClaimFolder resolved.
absl::StatusOr<TrainingData> BeginPhase(const Config& last_config, Communicator& group, const RunOptions& options,
                                        Task& task, Phase& phase);

absl::StatusOr<Plan> MakePlan(Communicator& group, const Config& config, const Phase& phase, const Dataset& data);

}  // namespace dalle2
