// DIR/tensorboard/: the metrics and the grids as TensorBoard's events.
#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "dalle2/tracking/metrics_reader.h"

namespace dalle2 {

class TensorboardLog {
 public:
  // Begins a file in place of those of earlier starts, which may hold steps that are about to be taken again.
  static absl::StatusOr<TensorboardLog> Open(const Path& run_folder);

  absl::Status Add(const LoggedStep& logged);
  absl::Status Flush();

 private:
  TensorboardLog(Path run_folder, File file) : folder_(std::move(run_folder)), file_(std::move(file)) {}

  Path folder_;
  File file_;
  std::string unwritten_;
};

}  // namespace dalle2
