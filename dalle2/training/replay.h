// The work of `verify`: it takes a stretch of a bitwise run again in one process, and compares each step with the
// record. It evaluates nothing, so the plateau monitor gets the recorded metrics. It writes nothing into the run.
#pragma once

#include <cstdint>
#include <functional>
#include <string>

#include "absl/status/statusor.h"
#include "dalle2/training/stretch.h"
#include "dalle2/training/task.h"

namespace dalle2 {

struct ReplayResult {
  bool agrees = false;
  int64_t step = 0;  // The first step at which the record differs, or else the last that was compared.
  std::string text;  // For the user.
};

// `job` has one rank, and the settings of the stretch's configs. `build` is this program's.
absl::StatusOr<ReplayResult> Replay(const Stretch& stretch, const Job& job, const std::string& build,
                                    const std::function<absl::StatusOr<Task>(const Config&)>& make_task);

}  // namespace dalle2
