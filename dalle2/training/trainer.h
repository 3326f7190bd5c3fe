// The training loop, for every model family.
#pragma once

#include "absl/status/statusor.h"
#include "dalle2/distributed/job.h"
#include "dalle2/training/run_options.h"
#include "dalle2/training/task.h"

namespace dalle2 {

enum class Ending { kDone, kAtMaxSteps, kInterrupted };

// Starts the run, or goes on with the one in the folder. All ranks call it.
absl::StatusOr<Ending> Train(Task task, const Job& job, const RunOptions& options);

}  // namespace dalle2
