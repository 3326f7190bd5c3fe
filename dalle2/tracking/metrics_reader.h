// Follows a metrics.jsonl that a run is writing.
#pragma once

#include <functional>
#include <map>
#include <string>

#include "dalle2/io/file.h"

namespace dalle2 {

// A step's line has this once its evaluation is complete.
inline constexpr const char* kEvaluationTime = "evaluation_s";

struct LoggedStep {
  int64_t step;
  std::map<std::string, double> values;  // Those that are finite.
};

class MetricsReader {
 public:
  explicit MetricsReader(const Path& run_folder) : path_(run_folder / "metrics.jsonl") {}

  // Visits the lines that are new. An evaluation may yet add to the last one, so that is held back unless `to_the_end`.
  // Returns whether there were any.
  bool Read(bool to_the_end, const std::function<void(const LoggedStep&)>& visit);

 private:
  Path path_;
  int64_t offset_ = 0;
};

Path GridFile(const Path& run_folder, int64_t step);

}  // namespace dalle2
