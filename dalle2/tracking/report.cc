#include "dalle2/tracking/report.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "absl/strings/match.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "dalle2/base/strings.h"
#include "dalle2/text/encoding.h"
#include "dalle2/tracking/chart.h"
#include "dalle2/tracking/fault_report.h"
#include "dalle2/tracking/page.h"
#include "dalle2/tracking/run_changes.h"
#include "dalle2/tracking/run_events.h"
#include "dalle2/tracking/verdict.h"

namespace dalle2 {
namespace {

constexpr size_t kMostRows = 200;

std::string Field(const nlohmann::json& event, const char* key) {
  return EscapeHtml(CutText(TextOf(event, key), 2000));
}

std::string Count(const nlohmann::json& event, const char* key) {
  return WithCommas(std::llround(NumberOf(event, key)));
}

std::string Items(const nlohmann::json& event, const char* key) {
  std::string html;
  for (size_t i = 0; event.contains(key) && event[key].is_array() && i < std::min(event[key].size(), kMostRows); ++i)
    absl::StrAppend(&html, "<li>", Field({{"item", event[key][i]}}, "item"), "</li>");
  return html;
}

// Whether the change is to the data's files, or to a key of the data section.
bool ChangesData(const RunChange& change) {
  return absl::StrContains(change.text, "the data ") || absl::StrContains(change.text, " data.");
}

std::string Summary(const Curves& curves, const nlohmann::json& start, const std::vector<RunChange>& changes) {
  Verdict verdict = AssessRun(curves, TextOf(start, "metric"), TextOf(start, "higher_is_better") == "true");
  const auto data_change = std::find_if(changes.rbegin(), changes.rend(), ChangesData);
  if (data_change != changes.rend() && verdict.trend != Verdict::Trend::kTooEarly) {
    absl::StrAppend(&verdict.reason, " The data was amended after step ", WithCommas(data_change->step),
                    ", so earlier values may have been measured on other held-out samples.");
  }
  constexpr std::array kClasses = {"", "good", "level", "bad", "bad"};
  return absl::StrFormat(
      R"(<p>Step %s of %s, as of %s.</p><section class="verdict %s"><h2>%s</h2><p>%s</p><p>%s</p></section>)",
      WithCommas(curves.step), Count(start, "last_step"), FormatDate(SecondsSince1970()),
      kClasses[static_cast<int>(verdict.trend)], verdict.headline, EscapeHtml(verdict.reason), verdict.loader);
}

std::string ChangeList(const std::vector<RunChange>& changes) {
  if (changes.empty()) return "";
  std::string html = "<h2>Amendments and branches</h2><table>";
  for (size_t i = 0; i < changes.size(); ++i) {
    absl::StrAppendFormat(&html,
                          R"(<tr><td><span class="badge grey"><b>%d</b></span><td>after step %s<td class="lines">%s)",
                          i + 1, WithCommas(changes[i].step), EscapeHtml(changes[i].text));
  }
  return html + "</table>";
}

// What all charts of a run have in common: the steps, the changes, and the restarts at which nothing changed.
Chart EmptyChart(const Curves& curves, const RunEvents& events, const std::vector<RunChange>& changes) {
  Chart chart = {.x_end = static_cast<double>(curves.step)};
  for (size_t i = 0; i < std::min(changes.size(), kMostRows); ++i) {
    // The line of the step that a change follows may not have been read yet.
    chart.x_end = std::max(chart.x_end, static_cast<double>(changes[i].step));
    chart.marks.push_back({static_cast<double>(changes[i].step), i + 1, changes[i].text, "grey"});
  }
  for (const nlohmann::json& event : events.all()) {
    const double step = NumberOf(event, "step");
    if (TextOf(event, "event") != "start" || step == 0 || chart.restarts.size() == kMostRows) continue;
    if (std::ranges::count(chart.marks, step, &Chart::Mark::x) == 0) chart.restarts.push_back(step);
  }
  return chart;
}

std::string Charts(const Curves& curves, const Chart& empty) {
  std::string html = R"(<h2>Learning</h2><div class="charts">)";
  const auto add = [&](const std::string& title, const std::vector<std::string>& names) {
    Chart chart = empty;
    chart.title = title;
    chart.metric = names[0];
    for (const std::string& name : names) {
      if (const auto curve = curves.by_name.find(name); curve != curves.by_name.end())
        chart.lines.push_back({name, curve->second.points(), curve->second.last(), chart.lines.size()});
    }
    html += DrawChart(chart);
  };
  add("Loss", {"loss", "val_loss", "val_loss_ema"});
  for (const ChartTopic& topic : ImageMetricTopics()) add(topic.title, {topic.metric});
  const std::string noise = curves.by_name.contains("val_loss_ema") ? "val_loss_ema_noise_" : "val_loss_noise_";
  add("Validation loss by noise level (1 is the least)", {noise + "1", noise + "2", noise + "3", noise + "4"});
  for (const std::string& name : FamilyMetrics(curves)) add(name, {name});
  add("Learning rate", {"lr"});
  add("Gradient norm", {"grad_norm"});
  html += R"(</div><h2>Speed</h2><div class="charts">)";
  add("Samples a second", {"samples_per_s"});
  add("Share of the time that is spent waiting for data", {"data_wait_share"});
  return html + (empty.restarts.empty() ? "</div>" : "</div><p>A dashed line is a restart.</p>");
}

std::string History(const RunEvents& events) {
  std::vector<std::string> rows;
  int64_t restarts = 0;
  bool has_started = false;
  bool running = false;
  for (const nlohmann::json& event : events.all()) {
    const std::string kind = TextOf(event, "event");
    std::string what = kind == "amend" ? EscapeHtml(DescribeChange(event)) : Field(event, "text");
    if (kind == "withdraw") what.insert(0, "Took back an amendment that was never saved: ");
    if (kind == "start") {
      what = absl::StrCat(has_started ? "Restarted" : "Started", " on ", Count(event, "ranks"), " × ",
                          Field(event, "device"), ".", running ? " The job before it was killed." : "");
      if (has_started) ++restarts;
      has_started = running = true;
    }
    if (kind == "end") running = false;
    // The jobs before a branch were its parent's.
    if (kind == "branch") has_started = running = false;
    if (!what.empty()) {
      rows.push_back(absl::StrCat("<tr><td>", FormatDate(NumberOf(event, "time")), "<td>step ", Count(event, "step"),
                                  "<td>", what));
    }
  }
  if (rows.size() > kMostRows) rows.erase(rows.begin(), rows.end() - kMostRows);
  return absl::StrCat("<h2>History</h2><p>Restarts: ", restarts, ".</p><table>", absl::StrJoin(rows, "\n"), "</table>");
}

}  // namespace

std::string Report::Html() {
  const RunEvents events(folder_);
  const nlohmann::json start = events.Last("start");
  const std::vector<RunChange> changes = ChangesOf(events);
  const std::string name = std::filesystem::absolute(folder_ / "").lexically_normal().parent_path().filename();
  std::string html = absl::StrCat(StartPage(name), Summary(curves_, start, changes));
  if (const std::string grids = grids_.Html(curves_.step); !grids.empty()) {
    absl::StrAppend(
        &html,
        "<h2>Samples</h2><p>Under each real image is what the model generated in its place, always from the "
        "same noise.</p>",
        grids);
  }
  const std::string skipped = Items(events.Last("skipped"), "reasons");
  absl::StrAppend(&html, ChangeList(changes), Charts(curves_, EmptyChart(curves_, events, changes)),
                  "<h2>Skipped samples</h2>",
                  skipped.empty() ? "<p>None, as of the last checkpoint.</p>" : "<ul>" + skipped + "</ul>",
                  FaultReportHtml(folder_, events, times_), History(events));
  absl::StrAppend(&html, "<h2>Build</h2><p>", Field(start, "build"), "</p><h2>Config</h2><pre>",
                  EscapeHtml(CutText(ReadFile(folder_ / "resolved_config.textproto").value_or(""), 100'000)),
                  "</pre></html>\n");
  return html;
}

}  // namespace dalle2
