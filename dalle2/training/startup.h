// What the ranks settle together before the first step: the folder, the config, the data, and the run's length.
#pragma once

#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "dalle2/checkpoint/mirror.h"
#include "dalle2/data/source.h"
#include "dalle2/distributed/job.h"
#include "dalle2/training/plan.h"
#include "dalle2/training/run_folder.h"

namespace dalle2 {

// Only rank 0 has these.
struct Claim {
  std::optional<RunFolderLock> lock;
  std::optional<Mirror> mirror;
};

// Rank 0 locks the folder, restores it from checkpoint.mirror_url, and checks the config against the earlier run's.
// All ranks then take its config, with the global batch size filled in.
absl::Status ClaimFolder(const Job& job, const Path& folder, Config& config, Claim& claim);

struct AgreedData {
  DataIdentity identity;
  std::string amendment;  // What has changed since the checkpoint, if that is allowed. Only rank 0 has it.
};

// Rank 0 checks the data, and compares it with the newest checkpoint's. A change is an error unless `amend`.
absl::StatusOr<AgreedData> AgreeOnData(Communicator& group, const Path& folder, bool amend, Dataset& data);

absl::StatusOr<Plan> MakePlan(Communicator& group, const Config& config, const Dataset& data);

}  // namespace dalle2
