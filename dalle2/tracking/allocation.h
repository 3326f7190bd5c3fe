// Which allocation a job runs in. The report counts the time between two jobs only if both had the same one.
#pragma once

#include <string>

#include "dalle2/base/environment.h"
#include "nlohmann/json.hpp"

namespace dalle2 {

// The script that `launch` writes sets it to "SECONDS RANKS": when the script began, in seconds since 1970, and how
// many ranks all of its nodes could run, spares included.
inline constexpr const char* kAllocationVariable = "DALLE2_ALLOCATION";

// The `allocation` of a start event. `parent` names the process that started this one. It has:
//   id         the same for all jobs of one allocation, and "" for a lone process
//   continues  true if torchrun has restarted the job, perhaps with another node's agent as the parent
//   began      and `ranks`, if the variable above says them
nlohmann::json DescribeAllocation(const Environment& environment, const std::string& parent);

}  // namespace dalle2
