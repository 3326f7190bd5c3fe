#include "dalle2/tracking/report.h"

#include <array>
#include <cmath>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/time/time.h"
#include "dalle2/base/strings.h"
#include "dalle2/text/encoding.h"
#include "dalle2/tracking/chart.h"
#include "dalle2/tracking/run_events.h"
#include "dalle2/tracking/verdict.h"

namespace dalle2 {
namespace {

constexpr size_t kMostRows = 200;

constexpr std::string_view kHead = R"(<!DOCTYPE html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; style-src 'unsafe-inline'; script-src 'unsafe-inline'">
<style>
:root { color-scheme: light dark }
body { font: 15px/1.5 system-ui, sans-serif; max-width: 1240px; margin: 24px auto; padding: 0 16px; overflow-wrap: anywhere }
h1 { margin: 0 } h2 { margin: 28px 0 8px; font-size: 19px } h3 { margin: 0; font-size: 14px }
.verdict { border-left: 5px solid #888; background: #8881; padding: 4px 16px; margin: 16px 0 }
.verdict h2, .verdict p { margin: 8px 0 }
.good { border-color: #009e73 } .level { border-color: #e69f00 } .bad { border-color: #d55e00 }
.charts { display: grid; grid-template-columns: repeat(auto-fill, minmax(320px, 1fr)); gap: 20px }
figure { margin: 0 } figcaption { font-size: 13px } figcaption span { display: inline-block; margin-right: 8px }
figcaption i { display: inline-block; width: 12px; height: 3px; margin: 0 4px 3px 0; background: currentColor }
text { font-size: 11px; fill: #888 } circle { fill: currentColor }
polyline { fill: none; stroke: currentColor; stroke-width: 1.8; stroke-linejoin: round } .dense { stroke-width: 1 }
.rule { stroke: #8883 } .mark { stroke: #8888; stroke-dasharray: 3 3 }
.c0 { color: #3a8fd0 } .c1 { color: #e69f00 } .c2 { color: #009e73 } .c3 { color: #cc79a7 }
.grid { max-width: 100% } #slider { width: min(480px, 60%); vertical-align: middle }
td { padding: 2px 18px 2px 0; vertical-align: top } td:nth-child(-n+2) { white-space: nowrap }
ol { columns: 280px; font-size: 13px } pre { font-size: 13px; white-space: pre-wrap }
</style>
)";

std::string Field(const nlohmann::json& event, const char* key) {
  return EscapeHtml(CutText(TextOf(event, key), 2000));
}

double NumberOf(const nlohmann::json& event, const char* key) {
  return event.contains(key) && event[key].is_number() ? std::clamp(event[key].get<double>(), 0.0, 1e15) : 0;
}

std::string Count(const nlohmann::json& event, const char* key) {
  return WithCommas(std::llround(NumberOf(event, key)));
}

std::string Date(double seconds) {
  return absl::FormatTime("%Y-%m-%d %H:%M UTC", absl::FromUnixSeconds(std::llround(seconds)), absl::UTCTimeZone());
}

std::string Items(const nlohmann::json& event, const char* key) {
  std::string html;
  for (size_t i = 0; event.contains(key) && event[key].is_array() && i < std::min(event[key].size(), kMostRows); ++i)
    absl::StrAppend(&html, "<li>", Field({{"item", event[key][i]}}, "item"), "</li>");
  return html;
}

std::string Summary(const Curves& curves, const nlohmann::json& start) {
  const Verdict verdict = AssessRun(curves, TextOf(start, "metric"), TextOf(start, "higher_is_better") == "true");
  constexpr std::array kClasses = {"", "good", "level", "bad", "bad"};
  return absl::StrFormat(
      R"(<p>Step %s of %s, as of %s.</p><section class="verdict %s"><h2>%s</h2><p>%s</p><p>%s</p></section>)",
      WithCommas(curves.step), Count(start, "last_step"), Date(SecondsSince1970()),
      kClasses[static_cast<int>(verdict.trend)], verdict.headline, EscapeHtml(verdict.reason), verdict.loader);
}

std::string Charts(const Curves& curves, const RunEvents& events) {
  std::vector<double> restarts;
  for (const nlohmann::json& event : events.all()) {
    if (TextOf(event, "event") == "start" && NumberOf(event, "step") > 0 && restarts.size() < kMostRows)
      restarts.push_back(NumberOf(event, "step"));
  }
  std::string html = R"(<h2>Learning</h2><div class="charts">)";
  const auto add = [&](std::string_view title, const std::vector<std::string>& names) {
    html += DrawChart(title, curves, names, restarts);
  };
  add("Loss", {"loss", "val_loss", "val_loss_ema"});
  for (const auto& [name, title] : {std::pair{"fd_dinov2", "Fréchet distance on DINOv2 (lower is better)"},
                                    {"fid", "FID (lower is better)"},
                                    {"kid", "KID (lower is better)"},
                                    {"inception_score", "Inception Score (higher is better)"},
                                    {"lpips", "LPIPS (lower is better)"},
                                    {"clip_score", "CLIP score (higher is better)"}})
    add(title, {name});
  const std::string noise = curves.by_name.contains("val_loss_ema") ? "val_loss_ema_noise_" : "val_loss_noise_";
  add("Validation loss by noise level (1 is the least)", {noise + "1", noise + "2", noise + "3", noise + "4"});
  for (size_t count = 0; const auto& [name, curve] : curves.by_name) {
    if (((name.starts_with("val_") && !name.starts_with("val_loss")) || name == "temperature") && ++count <= 30)
      add(name, {name});
  }
  add("Learning rate", {"lr"});
  add("Gradient norm", {"grad_norm"});
  html += R"(</div><h2>Speed</h2><div class="charts">)";
  add("Samples a second", {"samples_per_s"});
  add("Share of the time that is spent waiting for data", {"data_wait_share"});
  return html + (restarts.empty() ? "</div>" : "</div><p>A dashed line is a restart.</p>");
}

std::string History(const RunEvents& events) {
  std::vector<std::string> rows;
  int64_t starts = 0;
  bool running = false;
  for (const nlohmann::json& event : events.all()) {
    const std::string kind = TextOf(event, "event");
    std::string what = Field(event, "text");
    if (kind == "start") {
      what = absl::StrCat(starts++ == 0 ? "Started" : "Restarted", " on ", Count(event, "ranks"), " × ",
                          Field(event, "device"), ".", running ? " The job before it was killed." : "");
    }
    running = kind == "start" || (running && kind != "end");
    if (!what.empty())
      rows.push_back(
          absl::StrCat("<tr><td>", Date(NumberOf(event, "time")), "<td>step ", Count(event, "step"), "<td>", what));
  }
  if (rows.size() > kMostRows) rows.erase(rows.begin(), rows.end() - kMostRows);
  return absl::StrCat("<h2>History</h2><p>Restarts: ", std::max<int64_t>(starts - 1, 0), ".</p><table>",
                      absl::StrJoin(rows, "\n"), "</table>");
}

}  // namespace

absl::Status Report::Write() {
  const RunEvents events(folder_);
  const nlohmann::json start = events.Last("start");
  const std::string name =
      EscapeHtml(std::filesystem::absolute(folder_ / "").lexically_normal().parent_path().filename().string());
  std::string html = absl::StrCat(kHead, "<title>", name, "</title><h1>", name, "</h1>", Summary(curves_, start));
  if (const std::string grids = grids_.Html(curves_.step); !grids.empty()) {
    absl::StrAppend(
        &html,
        "<h2>Samples</h2><p>Under each real image is what the model generated in its place, always from the "
        "same noise.</p>",
        grids, "<ol>", Items(events.Last("captions"), "captions"), "</ol>");
  }
  const std::string skipped = Items(events.Last("skipped"), "reasons");
  absl::StrAppend(&html, Charts(curves_, events), "<h2>Skipped samples</h2>",
                  skipped.empty() ? "<p>None, as of the last checkpoint.</p>" : "<ul>" + skipped + "</ul>",
                  History(events));
  absl::StrAppend(&html, "<h2>Build</h2><p>", Field(start, "build"), "</p><h2>Config</h2><pre>",
                  EscapeHtml(CutText(ReadFile(folder_ / "resolved_config.textproto").value_or(""), 100'000)),
                  "</pre></html>\n");
  return WriteFileAtomically(folder_ / "report.html", html);
}

}  // namespace dalle2
