// What --flops_profiler prints. See docs/speed.md.
#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "dalle2/base/timeline.h"
#include "dalle2/distributed/job.h"
#include "dalle2/training/task.h"

namespace dalle2 {

inline constexpr int64_t kProfiledSteps = 200;

// Of large square matrices, in floating-point operations a second.
double PeakOfProducts(at::Device device, at::ScalarType precision);

// Of this rank, as a mean over the timeline's steps but for the first few.
std::string DescribeProfile(const Task& task, const Job& job, const Timeline& timeline);

// In the Trace Event format, for chrome://tracing or Perfetto.
absl::Status WriteTrace(const Path& file, const Timeline& timeline);

}  // namespace dalle2
