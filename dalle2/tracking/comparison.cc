#include "dalle2/tracking/comparison.h"

#include <algorithm>
#include <cmath>
#include <set>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "dalle2/base/logging.h"
#include "dalle2/base/status.h"
#include "dalle2/base/strings.h"
#include "dalle2/text/encoding.h"
#include "dalle2/tracking/chart.h"
#include "dalle2/tracking/config_table.h"
#include "dalle2/tracking/find_runs.h"
#include "dalle2/tracking/grid_slider.h"
#include "dalle2/tracking/page.h"
#include "dalle2/tracking/run_changes.h"
#include "dalle2/tracking/verdict.h"

namespace dalle2 {
namespace {

constexpr size_t kMostMarks = 200;
constexpr size_t kMostGrids = 60;  // Of all runs together.

struct Run {
  std::string Heading() const { return Swatch(index) + EscapeHtml(name); }

  bool HasLastValue(const std::string& metric) const {
    return curves.by_name.contains(metric) && !(metric == "val_loss_ema" && curves.ema_is_off);
  }

  // The samples that the run had trained on after `step`. The batch size may have changed on the way.
  double SamplesAt(double step) const {
    const std::vector<Curve::Point>& points = curves.by_name.at("samples").points();
    const auto after = std::ranges::lower_bound(points, step, {}, &Curve::Point::step);
    const Curve::Point last = {static_cast<double>(curves.step), curves.by_name.at("samples").last()};
    const Curve::Point from = after == points.begin() ? Curve::Point{0, 0} : *(after - 1);
    const Curve::Point to = after == points.end() ? last : *after;
    if (to.step <= from.step) return to.value;
    return std::lerp(from.value, to.value, std::min((step - from.step) / (to.step - from.step), 1.0));
  }

  size_t index;
  std::string name;
  Path folder;
  Curves curves;
  RunEvents events;
};
using Runs = std::vector<Run>;

// A branch has its parent's earlier changes too, and the page lists each once.
struct SharedChange {
  std::string Classes() const { return runs.size() == 1 ? CurveClasses(runs[0]->index) : "grey"; }

  RunChange change;
  std::vector<const Run*> runs;
};

std::vector<SharedChange> AllChanges(const Runs& runs) {
  std::vector<SharedChange> all;
  for (const Run& run : runs) {
    for (const RunChange& change : ChangesOf(run.events)) {
      auto found = std::ranges::find(all, change, &SharedChange::change);
      if (found == all.end()) found = all.insert(all.end(), {change, {}});
      found->runs.push_back(&run);
    }
  }
  std::ranges::stable_sort(all, {}, [](const SharedChange& shared) { return shared.change.step; });
  return all;
}

// How the run's last job ended.
std::string EndOf(const Run& run) {
  std::string end;
  for (const nlohmann::json& event : run.events.all()) {
    if (TextOf(event, "event") == "start") end = "It is running, or was killed.";
    if (TextOf(event, "event") == "end") end = CutText(TextOf(event, "text"), 2000);
  }
  return end;
}

std::string Summaries(const Runs& runs) {
  std::vector<std::string> metrics = {"samples", "lr", "loss", "val_loss", "val_loss_ema"};
  for (const ChartTopic& topic : ImageMetricTopics()) metrics.push_back(topic.metric);
  metrics.emplace_back("samples_per_s");
  std::erase_if(metrics, [&](const std::string& metric) {
    return std::ranges::none_of(runs, [&](const Run& run) { return run.HasLastValue(metric); });
  });
  std::string html = absl::StrCat("<p>The last values of each run, as of ", FormatDate(SecondsSince1970()),
                                  R"(.</p><div class="wide"><table class="runs"><tr><th>Run<th>step)");
  for (const std::string& metric : metrics) absl::StrAppend(&html, "<th>", metric);
  for (const Run& run : runs) {
    const nlohmann::json start = run.events.Last("start");
    absl::StrAppend(&html, "\n<tr><th>", run.Heading(), "<td>", WithCommas(run.curves.step));
    if (start.contains("last_step"))
      absl::StrAppend(&html, " of ", WithCommas(std::llround(NumberOf(start, "last_step"))));
    for (const std::string& metric : metrics) {
      const std::string value = run.HasLastValue(metric) ? ShortNumber(run.curves.by_name.at(metric).last()) : "–";
      absl::StrAppend(&html, "<td>", value);
    }
    const Verdict verdict = AssessRun(run.curves, TextOf(start, "metric"), TextOf(start, "higher_is_better") == "true");
    absl::StrAppendFormat(&html, R"(<tr class="more"><td colspan="%d"><p class="verdict">%s <b>%s</b> %s</p>)",
                          metrics.size() + 2, EscapeHtml(EndOf(run)), verdict.headline, EscapeHtml(verdict.reason));
  }
  return html + "</table></div>";
}

std::string ConfigDifferences(const Runs& runs) {
  std::string html = "<h2>Config differences</h2>";
  std::vector<ConfigColumn> columns;
  for (const Run& run : runs) {
    absl::StatusOr<std::vector<Hyperparameter>> config = ReadHyperparameters(run.folder);
    if (config.ok()) {
      columns.push_back({run.Heading(), *std::move(config)});
      continue;
    }
    const std::string problem =
        absl::StrCat(run.name, " is left out of the table of config differences: ", config.status().message());
    LOG(WARNING) << problem;
    absl::StrAppend(&html, "<p>", EscapeHtml(problem), "</p>");
  }
  if (columns.size() < 2) return html + "<p>There are no two configs to compare.</p>";
  const std::string table = ConfigTable(columns);
  if (table.empty()) return html + "<p>The configs are the same.</p>";
  return absl::StrCat(html, R"(<p>Each run's config as it is now. Defaults are grey.</p><div class="wide">)", table,
                      "</div>");
}

std::string ChangeList(const std::vector<SharedChange>& changes) {
  if (changes.empty()) return "";
  std::string html = "<h2>Amendments and branches</h2><table>";
  for (size_t i = 0; i < changes.size(); ++i) {
    std::vector<std::string> names;
    for (const Run* run : changes[i].runs) names.push_back(EscapeHtml(run->name));
    absl::StrAppendFormat(
        &html, R"(<tr><td><span class="badge %s"><b>%d</b></span><td>after step %s<th>%s<td class="lines">%s)",
        changes[i].Classes(), i + 1, WithCommas(changes[i].change.step), absl::StrJoin(names, ", "),
        EscapeHtml(changes[i].change.text));
  }
  return html + "</table>";
}

std::vector<ChartTopic> Topics(const Runs& runs) {
  std::vector<ChartTopic> topics = {
      {"Training loss", "loss"}, {"Validation loss", "val_loss"}, {"Validation loss of the EMA", "val_loss_ema"}};
  std::ranges::copy(ImageMetricTopics(), std::back_inserter(topics));
  topics.push_back({"Learning rate", "lr"});
  topics.push_back({"Gradient norm", "grad_norm"});
  topics.push_back({"Samples a second", "samples_per_s"});
  std::set<std::string> others;
  for (const Run& run : runs) std::ranges::copy(FamilyMetrics(run.curves), std::inserter(others, others.end()));
  for (const std::string& metric : others) topics.push_back({metric, metric});
  return topics;
}

std::string Charts(const Runs& runs, const std::vector<SharedChange>& changes, bool by_samples) {
  const auto x_of = [&](const Run& run, double step) { return by_samples ? run.SamplesAt(step) : step; };
  const std::string x_name = by_samples ? "samples" : "step";
  std::string html = absl::StrFormat(R"(<div class="charts by-%s">)", x_name);
  for (const ChartTopic& topic : Topics(runs)) {
    const std::string& metric = topic.metric;
    const auto has_it = [&](const Run* run) { return run->curves.by_name.contains(metric); };
    Chart chart = {.title = topic.title,
                   .metric = metric,
                   .x_name = x_name,
                   .smooth = metric == "loss" || metric == "grad_norm" || metric == "samples_per_s",
                   .first_on_top = true};
    for (const Run& run : runs) {
      if (!has_it(&run)) continue;
      const Curve& curve = run.curves.by_name.at(metric);
      chart.lines.push_back({run.name, curve.points(), curve.last(), run.index});
      for (Curve::Point& point : chart.lines.back().points) point.step = x_of(run, point.step);
      chart.x_end = std::max(chart.x_end, x_of(run, static_cast<double>(run.curves.step)));
    }
    for (size_t i = 0; i < std::min(changes.size(), kMostMarks); ++i) {
      const auto run = std::ranges::find_if(changes[i].runs, has_it);
      if (run == changes[i].runs.end()) continue;
      const double x = x_of(**run, static_cast<double>(changes[i].change.step));
      chart.marks.push_back({x, i + 1, changes[i].change.text, changes[i].Classes()});
    }
    std::ranges::stable_sort(chart.marks, {}, &Chart::Mark::x);
    html += DrawChart(chart);
  }
  return html + "</div>";
}

// Whether a step is not the same number of samples throughout all runs.
bool BatchSizesDiffer(const Runs& runs) {
  std::vector<double> means;
  for (const Run& run : runs) {
    if (!run.curves.by_name.contains("samples")) return false;
    for (const auto& [step, samples] : run.curves.by_name.at("samples").points()) {
      if (step > 0) means.push_back(samples / step);
    }
  }
  return !means.empty() && std::ranges::max(means) > 1.0001 * std::ranges::min(means);
}

std::string CurvesSection(const Runs& runs, const std::vector<SharedChange>& changes) {
  constexpr std::string_view kAxisChoice =
      R"(The batch sizes differ. Show the curves <input type="radio" name="axis" id="by-step" autocomplete="off" checked>)"
      R"(<label for="by-step">by step</label><input type="radio" name="axis" id="by-samples" autocomplete="off">)"
      R"(<label for="by-samples">by samples seen</label><p></p>)";
  const std::string by_step = Charts(runs, changes, /*by_samples=*/false);
  const std::string charts =
      BatchSizesDiffer(runs) ? absl::StrCat(kAxisChoice, by_step, Charts(runs, changes, /*by_samples=*/true)) : by_step;
  return absl::StrCat("<h2>Curves</h2><section>", charts,
                      "</section><p>A long, noisy curve is drawn faintly under its moving average.</p>");
}

// Moves each run's own slider to that run's newest grid up to the chosen step, or else to its first.
constexpr std::string_view kCommonSlider = R"(<script>{
const common = document.getElementById("all-grids"), runs = [...document.querySelectorAll(".grid-slider")];
const stepsOf = run => [...run.querySelectorAll("img")].map(grid => Number(grid.alt.replace(/\D/g, "")));
const steps = [...new Set(runs.flatMap(stepsOf))].sort((a, b) => a - b);
common.parentElement.hidden = runs.length < 2;
common.max = steps.length - 1;
common.value = common.max;
(common.oninput = () => {
  const step = steps[common.value];
  common.nextElementSibling.textContent = "Step " + step.toLocaleString("en");
  for (const run of runs) {
    const slider = run.querySelector("input");
    slider.value = Math.max(stepsOf(run).filter(own => own <= step).length - 1, 0);
    slider.dispatchEvent(new Event("input"));
  }
})();
}</script>)";

std::string Grids(const Runs& runs) {
  const size_t grids_each = kMostGrids / runs.size();
  std::string sections;
  for (const Run& run : runs) {
    const std::string grids = GridSlider(run.folder, grids_each).Html(run.curves.step);
    if (!grids.empty()) absl::StrAppend(&sections, "<section><h3>", run.Heading(), "</h3>", grids, "</section>");
  }
  if (sections.empty()) return "";
  return absl::StrCat(
      "<h2>Samples</h2><p>Under each real image is what the model generated in its place.</p>",
      R"(<p><label for="all-grids">All runs</label><input id="all-grids" type="range"> <output></output></p>)",
      R"(<div class="beside">)", sections, "</div>", kCommonSlider);
}

}  // namespace

absl::StatusOr<std::string> ComparisonHtml(const std::vector<Path>& run_folders) {
  const std::vector<std::string> names = ShortNames(run_folders);
  Runs runs;
  for (size_t i = 0; i < run_folders.size(); ++i) {
    Curves curves;
    RETURN_IF_ERROR(ReadAllMetrics(run_folders[i], [&](const LoggedStep& logged) { curves.Add(logged); }));
    runs.push_back({i, names[i], run_folders[i], std::move(curves), RunEvents(run_folders[i])});
  }
  const std::vector<SharedChange> changes = AllChanges(runs);
  const std::string title = runs.size() <= 4 ? absl::StrJoin(names, ", ") : absl::StrCat(runs.size(), " runs");
  return absl::StrCat(StartPage(title), Summaries(runs), ConfigDifferences(runs), ChangeList(changes),
                      CurvesSection(runs, changes), Grids(runs), "</html>\n");
}

}  // namespace dalle2
