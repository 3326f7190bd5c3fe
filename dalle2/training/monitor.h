// Watches stopping.metric, and says when to lower the learning rate and when to stop. Checkpoints hold its state.
#pragma once

#include "absl/status/statusor.h"
#include "dalle2/config/checkpoint.pb.h"
#include "dalle2/training/task.h"

namespace dalle2 {

class PlateauMonitor {
 public:
  // It is an error if the task does not measure that metric.
  static absl::StatusOr<PlateauMonitor> Create(const Task& task);

  // If the metric is another now, only the learning rate carries over.
  void Resume(const MonitorState& saved);
  // After an amendment, earlier measurements say nothing of whether the run still gains. The learning rate stays.
  void ForgetGains();
  // A step that it has seen changes nothing. Returns whether the rate was lowered.
  bool Observe(int64_t step, double value);

  const MonitorState& state() const { return state_; }
  bool higher_is_better() const { return higher_is_better_; }
  bool out_of_patience() const { return config_.patience() > 0 && state_.stale() >= config_.patience(); }

 private:
  PlateauMonitor() = default;

  StoppingConfig config_;
  double least_scale_ = 0;
  bool higher_is_better_ = false;
  MonitorState state_;
};

}  // namespace dalle2
