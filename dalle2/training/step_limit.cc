#include "dalle2/training/step_limit.h"

#include <cmath>

#include "dalle2/base/status.h"

namespace dalle2 {

absl::Status CheckWatchdog(const Config& config) {
  const WatchdogConfig& watchdog = config.watchdog();
  if (!watchdog.has_min_timeout_s() || watchdog.min_timeout_s() <= config.parallel().timeout_s())
    return absl::OkStatus();
  return BadInput("watchdog.min_timeout_s is ", watchdog.min_timeout_s(),
                  ", and parallel.timeout_s ends any wait after ", config.parallel().timeout_s(),
                  " s. Raise parallel.timeout_s too.");
}

bool TimeoutFollowsStep(const Config& config) {
  if (config.watchdog().has_min_timeout_s() || config.watchdog().has_timeout_steps()) return true;
  // A step that offloads to disk stalls whenever the file system does.
  return !config.parallel().has_timeout_s() && config.parallel().offload() != ParallelConfig::disk;
}

void StepLimiter::AddRound(double seconds) {
  constexpr size_t kRecentRounds = 30;
  recent_s_.push_back(seconds);
  if (recent_s_.size() > kRecentRounds) recent_s_.pop_front();
}

StepLimit StepLimiter::limit() const {
  if (recent_s_.empty() || !TimeoutFollowsStep(config_)) return {};
  const double by_steps = config_.watchdog().timeout_steps() * std::ranges::max(recent_s_);
  const double floor = std::max<double>(config_.watchdog().min_timeout_s(), 2 * first_s_);
  return {absl::Seconds(std::ceil(std::max(by_steps, floor))), by_steps > floor ? kTimeoutStepsKey : kMinTimeoutKey};
}

}  // namespace dalle2
