#include "dalle2/tracking/allocation.h"

#include <sstream>

#include "absl/strings/str_cat.h"

namespace dalle2 {

nlohmann::json DescribeAllocation(const Environment& environment, const std::string& parent) {
  nlohmann::json allocation = {{"id", ""}};
  if (const std::string job = Lookup(environment, "SLURM_JOB_ID"); !job.empty()) {
    // A job that is requeued keeps its number.
    const std::string requeues = Lookup(environment, "SLURM_RESTART_COUNT");
    allocation["id"] = absl::StrCat("slurm ", job, ".", requeues.empty() ? "0" : requeues);
  } else if (environment.contains("DALLE2_NPROC") || environment.contains("TORCHELASTIC_RUN_ID")) {
    allocation["id"] = parent;
  }
  if (const std::string restarts = Lookup(environment, "TORCHELASTIC_RESTART_COUNT"); !restarts.empty())
    allocation["continues"] = restarts != "0";
  int64_t began = 0;
  int64_t ranks = 0;
  if (std::istringstream(Lookup(environment, kAllocationVariable)) >> began >> ranks)
    allocation.update({{"began", began}, {"ranks", ranks}});
  return allocation;
}

}  // namespace dalle2
