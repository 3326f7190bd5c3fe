// The training loop, for every model family.
#pragma once

#include <functional>
#include <string>

#include "absl/status/statusor.h"
#include "dalle2/distributed/job.h"
#include "dalle2/io/file.h"
#include "dalle2/training/task.h"

namespace dalle2 {

struct RunOptions {
  Path folder;
  int64_t max_steps = 0;  // Stop and save at this step. 0: at the run's end.
  bool amend = false;     // Resume although the contents of the data have changed.
  std::string build;      // For the manifests.
  // Stop after kProfiledSteps, and print where they went. It also writes `trace`, if that is set.
  bool profile = false;
  Path trace;
  // If not empty, the run may take no further step, and this says why.
  std::string why_frozen;
  // Whether this process was asked to stop. One rank's word is enough.
  std::function<bool()> stop_requested = [] { return false; };
};

enum class Ending { kDone, kAtMaxSteps, kInterrupted };

// Starts the run, or goes on with the one in the folder. All ranks call it.
absl::StatusOr<Ending> Train(Task task, const Job& job, const RunOptions& options);

}  // namespace dalle2
