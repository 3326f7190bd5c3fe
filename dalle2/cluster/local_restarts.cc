#include "dalle2/cluster/local_restarts.h"

#include <cstdlib>

#include "dalle2/base/exit_status.h"
#include "dalle2/base/logging.h"
#include "dalle2/base/status.h"
#include "dalle2/distributed/platform/local_ranks.h"
#include "dalle2/faults/restarts.h"

namespace dalle2 {

absl::StatusOr<int> RunLocalRanksWithRestarts(const LocalRestarts& job, char** argv,
                                              const std::atomic<bool>& stop_requested) {
  RETURN_IF_ERROR(At("--output_dir", MakeFolders(job.output_dir)));
  while (true) {
    const std::string start = NewStartId();
    setenv(kStartVariable, start.c_str(), /*replace=*/1);
    ASSIGN_OR_RETURN(const LocalEnding ending, RunLocalRanksOnce(job.ranks, argv, stop_requested));
    const bool is_fault =
        ending.status != kExitDone && ending.status != kExitBadInput && ending.status != kExitRunAgain;
    if (!is_fault || ending.signalled) return ending.status;

    // A folder that was deleted under the job stays deleted.
    if (!IsFolder(job.output_dir))
      return Failure("the job is not restarted, since there is no ", job.output_dir.string(), ".");
    const FailedStart failed = {
        .start = start, .stage = job.stage, .message = ending.first_failure, .max_restarts = job.max_restarts};
    ASSIGN_OR_RETURN(const int restart, SettleFault(job.output_dir, failed));
    LOG(WARNING) << "starting again from the last checkpoint: restart " << restart << " of " << job.max_restarts << ".";
  }
}

}  // namespace dalle2
