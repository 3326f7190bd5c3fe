#include "dalle2/tracking/metrics_reader.h"

#include <fstream>
#include <optional>

#include "absl/strings/str_cat.h"
#include "dalle2/io/formats/json.h"

namespace dalle2 {
namespace {

std::optional<LoggedStep> Parse(std::string_view line) {
  const nlohmann::json object = ParseShallowJson(line).value_or(nullptr);
  if (!object.is_object() || !object.contains("step") || !object["step"].is_number_integer()) return std::nullopt;
  LoggedStep logged = {object["step"], {}};
  for (const auto& [name, value] : object.items()) {
    if (value.is_number() && name != "step") logged.values[name] = value;
  }
  return logged;
}

}  // namespace

bool MetricsReader::Read(bool to_the_end, const std::function<void(const LoggedStep&)>& visit) {
  const int64_t before = offset_;
  std::ifstream lines(path_);
  lines.seekg(offset_);
  std::optional<LoggedStep> held;
  int64_t held_end = offset_;
  const auto release = [&] {
    visit(*held);
    offset_ = held_end;
  };
  int64_t end = offset_;
  for (std::string line; std::getline(lines, line) && !lines.eof();) {
    end += std::ssize(line) + 1;
    std::optional<LoggedStep> next = Parse(line);
    if (!next) continue;
    if (held) release();
    held = std::move(next);
    held_end = end;
  }
  if (held && (to_the_end || held->values.contains(kEvaluationTime))) release();
  return offset_ != before;
}

Path GridFile(const Path& run_folder, int64_t step) {
  return run_folder / "samples" / absl::StrCat("step_", step, ".png");
}

}  // namespace dalle2
