// Runs that begin with another run's past: `train --from` and `train --replay`. The other run is only read.
#pragma once

#include <optional>

#include "absl/status/statusor.h"
#include "dalle2/config/checkpoint.pb.h"
#include "dalle2/training/run_options.h"

namespace dalle2 {

// The config that a new folder takes from the run that the options name, or nothing if they name none. It leaves out
// what would write to that run's mirror or trackers.
absl::StatusOr<std::optional<Config>> InheritedConfig(const RunOptions& options);

// "stage:NAME" is a folder beside the run in `run`, which a run elsewhere must name by its path.
Config WithStagesAsPaths(Config config, const Path& run);

// Fills the options' folder with the checkpoint, the history and the amendments that they name. If the folder holds a
// run already, it only checks that this is where that run came from, so the same command again resumes. The caller
// holds the folder's lock.
absl::Status CreateBranch(const RunOptions& options, const Config& config);

// Whether a run whose newest checkpoint is `saved` may be amended: with --amend, or with --from at its branch point.
bool MayAmend(const RunOptions& options, const std::optional<Manifest>& saved);

// Checks all that can be checked before a job starts, and writes nothing. As ResolveAndCheckConfig, for whichever run
// the options go on with.
absl::Status CheckConfigOfRun(Config& config, int ranks, const RunOptions& options);

}  // namespace dalle2
