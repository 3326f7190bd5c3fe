// Ranks as threads of the test's own process. They run the same code as processes do, and start far sooner.
#pragma once

#include <functional>

#include "absl/status/status.h"
#include "dalle2/distributed/job.h"
#include "dalle2/testing/process.h"

namespace dalle2 {

// Each rank computes on one thread.
void OnRanks(int ranks, const Config& config, const std::function<void(const Job&)>& work);

// As `train` does with these arguments, which may have --nproc=N, --max_steps=N, --amend, --from, --replay and
// overrides. Returns rank 0's status.
absl::Status TrainOnThreads(const Path& config_file, const Path& folder, const Arguments& arguments);

}  // namespace dalle2
