// Leaves out of a job the ranks whose devices have computed wrong results in this run, under any launcher.
#pragma once

#include <vector>

#include "absl/status/statusor.h"
#include "dalle2/distributed/standby.h"
#include "dalle2/training/run_options.h"

namespace dalle2 {

// All ranks call it. If the stages' layouts cannot use the number of ranks that is left, the last ranks are left out
// too.
absl::StatusOr<Standby> LeaveOutWrongRanks(const std::vector<Recipe::Stage>& stages, const RunOptions& options,
                                           Meeting& meeting);

}  // namespace dalle2
