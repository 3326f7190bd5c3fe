#include "dalle2/tracking/run_changes.h"

#include <algorithm>
#include <cmath>
#include <map>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "dalle2/text/encoding.h"

namespace dalle2 {
namespace {

std::pair<int64_t, std::string> StepAndText(const nlohmann::json& event) {
  return {std::llround(NumberOf(event, "step")), TextOf(event, "text")};
}

}  // namespace

std::set<std::pair<int64_t, std::string>> AmendmentsIn(const RunEvents& events) {
  std::set<std::pair<int64_t, std::string>> amendments;
  for (const nlohmann::json& event : events.all()) {
    if (TextOf(event, "event") == "amend") amendments.insert(StepAndText(event));
    if (TextOf(event, "event") == "withdraw") amendments.erase(StepAndText(event));
  }
  return amendments;
}

std::vector<RunChange> ChangesOf(const RunEvents& events) {
  const std::set<std::pair<int64_t, std::string>> amendments = AmendmentsIn(events);
  std::map<int64_t, std::vector<std::string>> by_step;
  for (const nlohmann::json& event : events.all()) {
    const std::string text = DescribeChange(event);
    if (text.empty() || (TextOf(event, "event") == "amend" && !amendments.contains(StepAndText(event)))) continue;
    std::vector<std::string>& lines = by_step[std::llround(NumberOf(event, "step"))];
    std::erase(lines, text);
    lines.push_back(text);
  }
  std::vector<RunChange> changes;
  changes.reserve(by_step.size());
  for (const auto& [step, lines] : by_step) changes.push_back({step, absl::StrJoin(lines, "\n")});
  return changes;
}

std::string DescribeChange(const nlohmann::json& event) {
  const std::string kind = TextOf(event, "event");
  if (kind != "amend" && kind != "branch") return "";
  return absl::StrCat(kind == "amend" ? "Amended " : "", CutText(TextOf(event, "text"), 2000));
}

double NumberOf(const nlohmann::json& event, const char* key) {
  return event.contains(key) && event[key].is_number() ? std::clamp(event[key].get<double>(), 0.0, 1e15) : 0;
}

}  // namespace dalle2
