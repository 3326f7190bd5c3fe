#include "dalle2/tracking/fault_report.h"

#include <cmath>
#include <span>

#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/strings/strip.h"
#include "dalle2/base/strings.h"
#include "dalle2/text/encoding.h"
#include "dalle2/tracking/page.h"
#include "dalle2/tracking/run_changes.h"

namespace dalle2 {
namespace {

constexpr size_t kMostRows = 200;

std::string Text(std::string_view text) { return EscapeHtml(CutText(std::string(text), 2000)); }

std::string Count(double count) { return WithCommas(std::llround(std::clamp(count, 0.0, 1e15))); }

std::string Seconds(double seconds) {
  return seconds < 10 ? absl::StrFormat("%.1fs", seconds) : FormatSeconds(std::min(seconds, 1e15));
}

std::string Table(std::string_view heads, const std::vector<std::string>& rows) {
  const std::span<const std::string> shown = std::span(rows).last(std::min(rows.size(), kMostRows));
  const std::string cut = absl::StrCat("<p>These are the last ", shown.size(), " of ", rows.size(), ".</p>");
  return absl::StrCat(shown.size() < rows.size() ? cut : "", R"(<div class="wide"><table><tr>)", heads, "\n",
                      absl::StrJoin(shown, "\n"), "</table></div>");
}

int64_t NewestCheckpoint(const Path& run_folder) {
  int64_t newest = 0;
  for (const std::string& name : ListFolder(run_folder / "checkpoints").value_or(std::vector<std::string>())) {
    std::string_view number = name;
    if (int64_t step = 0; absl::ConsumePrefix(&number, "step_") && absl::SimpleAtoi(number, &step))
      newest = std::max(newest, step);
  }
  return newest;
}

std::string Allocation(const TimeAccount& account, const std::string& unit) {
  if (account.total() <= 0) return "";
  std::vector<std::string> rows;
  const auto add = [&](std::string_view what, double rank_seconds) {
    rows.push_back(absl::StrFormat("<tr><td>%s<td>%.1f%%<td>%s", what, 100 * rank_seconds / account.total(),
                                   ShortNumber(rank_seconds / 3600)));
  };
  add("Steps that were kept", account.useful);
  add("Steps that were done again", account.again);
  add("Detecting faults", account.detection);
  add("Starting and restarting", account.starting);
  add("Spares, and devices that were left out", account.unused);
  return absl::StrFormat(
      "<h2>Use of the allocation</h2><p>%.1f%% of %s %s did useful work. Saves and evaluations count as work, and time "
      "in the queue is not counted.</p>%s",
      100 * account.useful / account.total(), ShortNumber(account.total() / 3600), unit,
      Table("<th>Use<th>Share<th>" + unit, rows));
}

std::string Cause(const std::optional<Fault>& fault) {
  if (!fault) return "killed<td>The job left no record, so it may have gone on after its last known step.";
  std::vector<std::string> culprits;
  culprits.reserve(fault->culprits.size());
  for (const RankPlace& place : fault->culprits) culprits.push_back(place.Describe());
  std::string html = absl::StrCat(FaultKindName(fault->kind), "<td>", Text(fault->message));
  if (!culprits.empty()) absl::StrAppend(&html, "<br>At fault: ", Text(absl::StrJoin(culprits, "; ")), ".");
  if (!fault->action.empty()) absl::StrAppend(&html, "<br>", Text(fault->action));
  return html;
}

std::string Loss(const Interruption& each) {
  if (!each.ended_a_job) return "It came between two jobs.";
  return absl::StrFormat("<b>%s</b><br>steps done again: %s, in %s<br>detection: %s<br>restart: %s",
                         Seconds(each.again_s + each.detection_s + each.restart_s.value_or(0)), Count(each.steps_again),
                         Seconds(each.again_s), Seconds(each.detection_s),
                         each.restart_s ? Seconds(*each.restart_s) : "none yet");
}

std::string Faults(const TimeAccount& account) {
  if (account.interruptions.empty()) return "<h2>Faults</h2><p>None.</p>";
  std::vector<std::string> rows;
  rows.reserve(account.interruptions.size());
  for (const Interruption& each : account.interruptions) {
    rows.push_back(absl::StrCat("<tr><td>", FormatDate(each.time), "<td>", Count(each.step), "<td>", Cause(each.fault),
                                R"(<td class="whole">)", Loss(each)));
  }
  return "<h2>Faults</h2>" + Table("<th>When<th>After step<th>Kind<th>Cause<th>Time lost", rows);
}

std::string SlowDevices(const RunEvents& events, const std::string& unit) {
  // Each later event of a rank that stays slow brings its cost up to date.
  std::map<std::tuple<double, double, std::string>, nlohmann::json> latest;
  for (const nlohmann::json& event : events.all()) {
    if (TextOf(event, "event") == "branch") latest.clear();
    if (TextOf(event, "event") == "slow")
      latest[{NumberOf(event, "named_at"), NumberOf(event, "rank"), TextOf(event, "cause")}] = event;
  }
  if (latest.empty()) return "";
  std::vector<std::string> rows;
  for (const auto& [key, event] : latest) {
    const std::string gpu = TextOf(event, "gpu");
    rows.push_back(absl::StrFormat(
        "<tr><td>%s<td>%s step %s<td>rank %.0f on %s<td>It %s %s s a step, and the others %s s.<td>%.0f%%<td>%s",
        FormatDate(NumberOf(event, "named_at")), TextOf(event, "recovered") == "true" ? "recovered by" : "slow as of",
        Count(NumberOf(event, "step")), NumberOf(event, "rank"),
        Text(TextOf(event, "host") + (gpu.empty() ? "" : ", " + gpu)),
        TextOf(event, "cause") == "data" ? "waited for data for" : "computed for",
        ShortNumber(NumberOf(event, "own_s")), ShortNumber(NumberOf(event, "others_s")), 100 * NumberOf(event, "share"),
        ShortNumber(NumberOf(event, "lost_rank_s") / 3600)));
  }
  return absl::StrCat("<h2>Slow devices</h2>",
                      Table("<th>Named<th>State<th>Device<th>Cause<th>Share of the step<th>" + unit + " lost", rows),
                      "<p>This time is part of the steps that were taken. If several devices were slow at once, their "
                      "costs overlap.</p>");
}

}  // namespace

std::string FaultReportHtml(const Path& run_folder, const RunEvents& events, const StepTimes& times) {
  const TimeAccount account = AccountForTime(events, times, ReadFaults(run_folder), NewestCheckpoint(run_folder));
  const std::string unit = TextOf(events.Last("start"), "device") == "GPU" ? "GPU-hours" : "rank-hours";
  return absl::StrCat(Allocation(account, unit), Faults(account), SlowDevices(events, unit));
}

}  // namespace dalle2
