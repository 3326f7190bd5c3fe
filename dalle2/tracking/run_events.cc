#include "dalle2/tracking/run_events.h"

#include <chrono>

#include "absl/strings/str_split.h"
#include "dalle2/base/logging.h"
#include "dalle2/base/status.h"
#include "dalle2/io/formats/json.h"

namespace dalle2 {
namespace {

constexpr std::string_view kName = "events.jsonl";

}  // namespace

void AddEvent(const Path& run_folder, std::string_view kind, int64_t step, nlohmann::json details) {
  details.update({{"event", kind}, {"step", step}, {"time", SecondsSince1970()}});
  const absl::Status status = [&]() -> absl::Status {
    const std::string before = ReadFile(run_folder / kName).value_or("");
    ASSIGN_OR_RETURN(File file, File::OpenToAppend(run_folder / kName));
    // A kill may have cut the line before.
    return file.Write(absl::StrCat(before.empty() || before.ends_with('\n') ? "" : "\n",
                                   details.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace), "\n"));
  }();
  if (!status.ok()) {
    LOG_FIRST_N(WARNING, 1) << "the report will lack an event: " << status.message();
  }
}

RunEvents::RunEvents(const Path& run_folder) {
  const std::string text = ReadFile(run_folder / kName).value_or("");
  for (const std::string_view line : absl::StrSplit(text, '\n')) {
    if (nlohmann::json event = ParseShallowJson(line).value_or(nullptr); event.is_object())
      all_.push_back(std::move(event));
  }
}

nlohmann::json RunEvents::Last(std::string_view kind) const {
  const auto found = std::find_if(all_.rbegin(), all_.rend(),
                                  [&](const nlohmann::json& event) { return TextOf(event, "event") == kind; });
  return found == all_.rend() ? nlohmann::json::object() : *found;
}

std::string TextOf(const nlohmann::json& event, const char* key) {
  if (!event.contains(key)) return "";
  return event[key].is_string() ? event[key].get<std::string>() : event[key].dump();
}

double SecondsSince1970() {
  return std::chrono::round<std::chrono::milliseconds>(std::chrono::system_clock::now().time_since_epoch()) /
         std::chrono::duration<double>(1);
}

}  // namespace dalle2
