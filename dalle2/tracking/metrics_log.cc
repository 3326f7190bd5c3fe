#include "dalle2/tracking/metrics_log.h"

#include <unistd.h>

#include <cerrno>
#include <fstream>

#include "dalle2/base/status.h"
#include "nlohmann/json.hpp"

namespace dalle2 {
namespace {

using Json = nlohmann::ordered_json;

absl::Status Truncate(const File& file, int64_t size) {
  RunWriteGuard();
  return ftruncate(file.descriptor(), size) == 0 ? absl::OkStatus() : FileError("write", file.path(), errno);
}

}  // namespace

absl::StatusOr<MetricsLog> MetricsLog::Open(const Path& path, int64_t step) {
  std::ifstream lines(path);
  std::string last_line;
  int64_t last_step = -1;
  std::string kept;
  bool is_prefix = true;  // Whether `kept` is the start of the file.
  bool has_dropped = false;
  for (std::string line; std::getline(lines, line) && !lines.eof();) {
    const Json object = Json::parse(line, nullptr, /*allow_exceptions=*/false);
    // A damaged line costs only itself.
    if (!object.is_object() || !object.contains("step") || !object["step"].is_number_integer() ||
        object["step"] > step) {
      has_dropped = true;
      continue;
    }
    is_prefix = !has_dropped;
    last_step = object["step"];
    last_line = line + "\n";
    kept += last_line;
  }
  if (!is_prefix) RETURN_IF_ERROR(WriteFileAtomically(path, kept));
  ASSIGN_OR_RETURN(File file, File::OpenToAppend(path));
  RETURN_IF_ERROR(Truncate(file, std::ssize(kept)));
  return MetricsLog(std::move(file), std::move(last_line), last_step);
}

absl::Status MetricsLog::Write(int64_t step, const std::string& start, const Metrics& metrics) {
  Json object = Json::parse(start);
  object["step"] = step;
  for (const auto& [name, value] : metrics) std::visit([&](auto number) { object[name] = number; }, value);
  last_line_ = object.dump() + "\n";
  last_step_ = -1;
  ASSIGN_OR_RETURN(const int64_t size, file_.Size());
  // On a full disk, half a line would spoil the next one.
  if (absl::Status written = file_.Write(last_line_); !written.ok()) {
    Truncate(file_, size).IgnoreError();
    return written;
  }
  last_step_ = step;
  return absl::OkStatus();
}

absl::Status MetricsLog::Append(int64_t step, const Metrics& metrics) { return Write(step, "{}", metrics); }

absl::Status MetricsLog::Amend(int64_t step, const Metrics& metrics) {
  if (step != last_step_) return Append(step, metrics);
  ASSIGN_OR_RETURN(const int64_t size, file_.Size());
  RETURN_IF_ERROR(Truncate(file_, size - std::ssize(last_line_)));
  return Write(step, std::string(last_line_), metrics);
}

bool MetricsLog::Has(int64_t step, const std::string& name) const {
  return step == last_step_ && Json::parse(last_line_).contains(name);
}

}  // namespace dalle2
