// How long a training step may stand still, from the steps that were measured.
#pragma once

#include <deque>

#include "absl/status/status.h"
#include "dalle2/config/config.pb.h"
#include "dalle2/distributed/comm/activity.h"

namespace dalle2 {

inline constexpr const char* kTimeoutStepsKey = "watchdog.timeout_steps";
inline constexpr const char* kMinTimeoutKey = "watchdog.min_timeout_s";

absl::Status CheckWatchdog(const Config& config);

// False if the config asks for a flat parallel.timeout_s.
bool TimeoutFollowsStep(const Config& config);

class StepLimiter {
 public:
  explicit StepLimiter(const Config& config) : config_(config) {}

  // The step in which kernels were loaded and chosen. A later step may do that again, for a new shape.
  void AddFirstStep(double seconds) { first_s_ = seconds; }
  // The longest of a few later steps.
  void AddRound(double seconds);

  // There is none until a round has been added.
  StepLimit limit() const;

 private:
  const Config& config_;
  double first_s_ = 0;
  std::deque<double> recent_s_;
};

}  // namespace dalle2
