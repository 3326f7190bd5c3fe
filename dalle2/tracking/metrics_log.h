// DIR/metrics.jsonl: one JSON object for each logged step.
#pragma once

#include <cstdint>
#include <string>
#include <utility>
#include <variant>
#include <vector>

#include "absl/status/statusor.h"
#include "dalle2/io/file.h"

namespace dalle2 {

// A number that is not finite is written as null.
using Metrics = std::vector<std::pair<std::string, std::variant<int64_t, double>>>;

class MetricsLog {
 public:
  // Drops the lines of steps after `step`, which a resumed run is about to take again, and a line that a kill cut.
  static absl::StatusOr<MetricsLog> Open(const Path& path, int64_t step);

  absl::Status Append(int64_t step, const Metrics& metrics);
  // Adds to the line of `step` if that is the last one, and otherwise appends.
  absl::Status Amend(int64_t step, const Metrics& metrics);
  bool Has(int64_t step, const std::string& name) const;

  absl::Status Sync() { return file_.Sync(); }

 private:
  MetricsLog(File file, std::string last_line, int64_t last_step)
      : file_(std::move(file)), last_line_(std::move(last_line)), last_step_(last_step) {}
  absl::Status Write(int64_t step, const std::string& start, const Metrics& metrics);

  File file_;
  std::string last_line_;
  int64_t last_step_;
};

}  // namespace dalle2
