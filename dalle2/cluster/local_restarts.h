// train --max_restarts: the ranks of --nproc start again after a fault.
#pragma once

#include <atomic>
#include <string>

#include "absl/status/statusor.h"
#include "dalle2/io/file.h"

namespace dalle2 {

struct LocalRestarts {
  int ranks = 1;
  int max_restarts = 0;  // In a row, that get no further than the step that failed.
  Path output_dir;
  std::string stage;
};

// As RunLocalRanks. Bad input and a signal to this process end the job as they do without restarts.
absl::StatusOr<int> RunLocalRanksWithRestarts(const LocalRestarts& job, char** argv,
                                              const std::atomic<bool>& stop_requested);

}  // namespace dalle2
