// DIR/tensorboard/: the metrics, the grids, the config and its amendments as TensorBoard's events.
#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "dalle2/tracking/metrics_reader.h"
#include "dalle2/tracking/run_changes.h"

namespace dalle2 {

class TensorboardLog {
 public:
  // Begins a file in place of those of earlier starts, which may hold steps that are about to be taken again.
  static absl::StatusOr<TensorboardLog> Open(const Path& run_folder);

  absl::Status Add(const LoggedStep& logged);
  // Takes all of the run's changes, and writes those that are new as text.
  void AddChanges(const std::vector<RunChange>& changes);
  absl::Status Flush();

 private:
  TensorboardLog(Path run_folder, File file) : folder_(std::move(run_folder)), file_(std::move(file)) {}

  Path folder_;
  File file_;
  std::string unwritten_;
  std::vector<RunChange> changes_;
};

}  // namespace dalle2
