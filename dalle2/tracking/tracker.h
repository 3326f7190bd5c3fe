// Keeps the report, TensorBoard's events and W&B up with a run, from its files, on a thread of its own. Training never
// waits for it, and its faults are warnings.
#pragma once

#include <atomic>
#include <optional>
#include <thread>

#include "absl/status/statusor.h"
#include "absl/synchronization/notification.h"
#include "dalle2/tracking/report.h"
#include "dalle2/tracking/tensorboard.h"
#include "dalle2/tracking/wandb_follower.h"

namespace dalle2 {

class Tracker {
 public:
  // From here on, metrics.jsonl may only grow, and change in its last line.
  Tracker(const Path& run_folder, const TrackerConfig& config);
  Tracker(const Tracker&) = delete;
  Tracker& operator=(const Tracker&) = delete;
  ~Tracker() { Close(/*patient=*/false); }

  // Takes in the last lines. If `patient`, it gives W&B a little time to finish.
  void Close(bool patient);
  // Ends without writing anything more, as the folder is no longer the run's.
  void Abandon();

 private:
  void Follow();
  bool Read(bool to_the_end);
  void KeepEventsIf(const absl::Status& status);

  Path folder_;
  TrackerConfig config_;
  MetricsReader reader_;
  Report report_;
  std::optional<TensorboardLog> events_;
  std::optional<WandbFollower> wandb_;
  absl::Notification closing_;
  std::atomic<bool> abandoned_ = false;
  std::thread thread_;
};

}  // namespace dalle2
