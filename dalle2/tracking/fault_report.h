// The report's sections on the allocation, the faults and the slow devices.
#pragma once

#include <string>

#include "dalle2/tracking/time_account.h"

namespace dalle2 {

std::string FaultReportHtml(const Path& run_folder, const RunEvents& events, const StepTimes& times);

}  // namespace dalle2
