#include "dalle2/tracking/chart.h"

#include <algorithm>
#include <cmath>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"

namespace dalle2 {
namespace {

constexpr double kLeft = 52;
constexpr double kRight = 390;
constexpr double kTop = 8;
constexpr double kBottom = 190;
constexpr size_t kMostDots = 30;  // A curve of more points is only a line.

using Points = std::vector<Curve::Point>;

struct Axis {
  // From 0 to 1.
  double Place(double value) const {
    return logarithmic ? std::log(value / low) / std::log(high / low) : (value / 2 - low / 2) / (high / 2 - low / 2);
  }

  // Round numbers between the ends.
  std::vector<double> Ticks() const {
    std::vector<double> ticks;
    if (logarithmic) {
      const int stride = 1 + static_cast<int>(std::log10(high) - std::log10(low)) / 6;
      for (auto power = static_cast<int>(std::floor(std::log10(low))); power <= std::log10(high); power += stride) {
        ticks.push_back(std::pow(10.0, power));
        if (high < 1000 * low) ticks.push_back(3 * ticks.back());
      }
    } else {
      double gap = std::pow(10, std::floor(std::log10(high / 5 - low / 5)));
      for (const double factor : {2.0, 2.5, 2.0}) gap *= high / 5 - low / 5 > gap ? factor : 1;
      for (int i = 0; i < 7; ++i) ticks.push_back((std::ceil(low / gap) + i) * gap + 0.0);
    }
    std::erase_if(ticks, [&](double tick) { return !std::isfinite(tick) || tick < low || tick > high; });
    return ticks;
  }

  double low;
  double high;
  bool logarithmic = false;
};

Axis VerticalAxis(const Chart& chart) {
  Axis axis = {INFINITY, -INFINITY};
  for (const Chart::Line& line : chart.lines) {
    for (const auto& [step, value] : line.points) axis = {std::min(axis.low, value), std::max(axis.high, value)};
  }
  if (chart.metric == "data_wait_share") return {0, 1};
  if (chart.metric == "samples_per_s" || chart.metric == "lr") axis.low = 0;
  if (axis.low > 0 && axis.high > 10 * axis.low) return {axis.low / 1.1, axis.high * 1.1, true};
  const double margin = std::max({axis.high / 20 - axis.low / 20, std::abs(axis.high) / 1000, 1e-12});
  return {axis.low == 0 ? 0 : axis.low - margin, axis.high + margin};
}

// From values to the SVG's coordinates.
struct Frame {
  double X(double step) const { return std::lerp(kLeft, kRight, across.Place(step)); }
  double Y(double value) const { return std::lerp(kBottom, kTop, up.Place(value)); }

  Axis across;
  Axis up;
};

std::string DrawAxes(const Frame& frame) {
  std::string svg;
  for (const double tick : frame.up.Ticks()) {
    absl::StrAppendFormat(&svg,
                          R"(<path class="rule" d="M%g %.1fH%g"/><text x="%g" y="%.1f" text-anchor="end">%s</text>)",
                          kLeft, frame.Y(tick), kRight, kLeft - 5, frame.Y(tick) + 4, ShortNumber(tick));
  }
  for (const double tick : frame.across.Ticks()) {
    absl::StrAppendFormat(&svg, R"(<text x="%.1f" y="206" text-anchor="middle">%s</text>)", frame.X(tick),
                          ShortNumber(tick));
  }
  return svg;
}

// Over a twenty-fifth of the curve, and at least five points. The window is centred, and so shrinks towards both ends.
Points MovingAverage(const Points& points) {
  const size_t full_reach = std::max<size_t>(points.size() / 50, 2);
  Points smooth = points;
  for (size_t i = 0; i < points.size(); ++i) {
    const size_t reach = std::min({full_reach, i, points.size() - 1 - i});
    smooth[i].value = 0;
    for (size_t j = i - reach; j <= i + reach; ++j)
      smooth[i].value += points[j].value / static_cast<double>(2 * reach + 1);
  }
  return smooth;
}

std::string DrawPolyline(const Frame& frame, const Points& points, const std::string& classes) {
  std::string svg = absl::StrFormat(R"(<polyline class="%s" points=")", classes);
  for (const auto& [step, value] : points) absl::StrAppendFormat(&svg, "%.1f,%.1f ", frame.X(step), frame.Y(value));
  return svg + "\"/>";
}

std::string DrawLine(const Frame& frame, const Chart::Line& line, bool smooth) {
  const std::string classes = CurveClasses(line.style);
  if (smooth && line.points.size() > kMostDots)
    return DrawPolyline(frame, line.points, classes + " raw") +
           DrawPolyline(frame, MovingAverage(line.points), classes);
  std::string svg = DrawPolyline(frame, line.points, line.points.size() > 200 ? classes + " dense" : classes);
  if (line.points.size() > kMostDots) return svg;
  for (const auto& [step, value] : line.points) {
    absl::StrAppendFormat(&svg, R"(<circle class="%s" cx="%.1f" cy="%.1f" r="2.5"/>)", classes, frame.X(step),
                          frame.Y(value));
  }
  return svg;
}

std::string DrawMarks(const Frame& frame, const std::vector<Chart::Mark>& marks) {
  constexpr double kRadius = 6.5;
  constexpr int kMostRows = 6;
  std::string svg;
  double previous_x = -INFINITY;
  int row = 0;
  for (const Chart::Mark& mark : marks) {
    const double x = frame.X(mark.x);
    // A number that would cover the one before goes under it.
    row = x - previous_x < 2 * kRadius ? (row + 1) % kMostRows : 0;
    previous_x = x;
    const double y = kTop + 2 * kRadius * row;
    absl::StrAppendFormat(&svg,
                          R"(<g class="change %1$s"><title>%2$s</title><path d="M%3$.1f %4$gV%5$g"/>)"
                          R"(<circle cx="%3$.1f" cy="%4$g" r="%6$g"/><text x="%3$.1f" y="%7$g">%8$d</text></g>)",
                          mark.classes, EscapeHtml(mark.text), x, y, kBottom, kRadius, y + 3, mark.number);
  }
  return svg;
}

}  // namespace

std::string DrawChart(const Chart& chart) {
  if (chart.lines.empty()) return "";
  const Frame frame = {.across = {0, std::max(chart.x_end, 5.0)}, .up = VerticalAxis(chart)};
  std::string html =
      absl::StrFormat(R"(<figure><h3>%1$s</h3><svg viewBox="0 0 410 212" role="img" aria-label="%1$s by %2$s">)",
                      EscapeHtml(chart.title), chart.x_name);
  html += DrawAxes(frame);
  for (const double restart : chart.restarts)
    absl::StrAppendFormat(&html, R"(<path class="mark" d="M%.1f %gV%g"/>)", frame.X(restart), kTop, kBottom);
  std::vector<const Chart::Line*> order;
  for (const Chart::Line& line : chart.lines) order.insert(chart.first_on_top ? order.begin() : order.end(), &line);
  for (const Chart::Line* line : order) html += DrawLine(frame, *line, chart.smooth);
  std::string legend;
  for (const Chart::Line& line : chart.lines) {
    absl::StrAppend(&legend, "<span>", Swatch(line.style), EscapeHtml(line.name), " <b>", ShortNumber(line.last),
                    "</b></span> ");
  }
  return absl::StrCat(html, DrawMarks(frame, chart.marks), R"(</svg><figcaption class="legend">)", legend,
                      "</figcaption></figure>\n");
}

std::vector<ChartTopic> ImageMetricTopics() {
  return {{"Fréchet distance on DINOv2 (lower is better)", "fd_dinov2"},
          {"FID (lower is better)", "fid"},
          {"KID (lower is better)", "kid"},
          {"Inception Score (higher is better)", "inception_score"},
          {"LPIPS (lower is better)", "lpips"},
          {"CLIP score (higher is better)", "clip_score"}};
}

std::vector<std::string> FamilyMetrics(const Curves& curves) {
  constexpr size_t kMost = 30;
  std::vector<std::string> names;
  for (const auto& [name, curve] : curves.by_name) {
    const bool is_own = (name.starts_with("val_") && !name.starts_with("val_loss")) || name == "temperature";
    if (is_own && names.size() < kMost) names.push_back(name);
  }
  return names;
}

}  // namespace dalle2
