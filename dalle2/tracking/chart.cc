#include "dalle2/tracking/chart.h"

#include <cmath>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_replace.h"
#include "dalle2/text/encoding.h"

namespace dalle2 {
namespace {

constexpr double kLeft = 52;
constexpr double kRight = 390;
constexpr double kTop = 8;
constexpr double kBottom = 190;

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

Axis AxisFor(const Curves& curves, const std::vector<std::string>& names) {
  Axis axis = {INFINITY, -INFINITY};
  for (const std::string& name : names) {
    for (const auto& [step, value] : curves.by_name.at(name).points())
      axis = {std::min(axis.low, value), std::max(axis.high, value)};
  }
  if (names[0] == "data_wait_share") return {0, 1};
  if (names[0] == "samples_per_s" || names[0] == "lr") axis.low = 0;
  if (axis.low > 0 && axis.high > 10 * axis.low) return {axis.low / 1.1, axis.high * 1.1, true};
  const double margin = std::max({axis.high / 20 - axis.low / 20, std::abs(axis.high) / 1000, 1e-12});
  return {axis.low == 0 ? 0 : axis.low - margin, axis.high + margin};
}

std::string Short(double value) {
  if (std::abs(value) >= 1e6 && std::abs(value) < 1e10) return absl::StrFormat("%.4gM", value / 1e6);
  return std::abs(value) >= 1e4 && std::abs(value) < 1e6 ? absl::StrFormat("%.4gk", value / 1e3)
                                                         : absl::StrFormat("%.4g", value);
}

}  // namespace

std::string EscapeHtml(std::string_view text) {
  return absl::StrReplaceAll(ToUtf8(ToCodePoints(text)),
                             {{"&", "&amp;"}, {"<", "&lt;"}, {">", "&gt;"}, {"\"", "&quot;"}, {"'", "&#39;"}});
}

std::string DrawChart(std::string_view title, const Curves& curves, const std::vector<std::string>& names,
                      const std::vector<double>& marks) {
  std::vector<std::string> present = names;
  std::erase_if(present, [&](const std::string& name) { return !curves.by_name.contains(name); });
  if (present.empty()) return "";
  const Axis across = {0, std::max(static_cast<double>(curves.step), 5.0)};
  const Axis up = AxisFor(curves, present);
  const auto x = [&](double step) { return std::lerp(kLeft, kRight, across.Place(step)); };
  const auto y = [&](double value) { return std::lerp(kBottom, kTop, up.Place(value)); };

  std::string html = absl::StrFormat(
      R"(<figure><h3>%1$s</h3><svg viewBox="0 0 410 212" role="img" aria-label="%1$s by step">)", EscapeHtml(title));
  for (const double tick : up.Ticks()) {
    absl::StrAppendFormat(&html,
                          R"(<path class="rule" d="M%g %.1fH%g"/><text x="%g" y="%.1f" text-anchor="end">%s</text>)",
                          kLeft, y(tick), kRight, kLeft - 5, y(tick) + 4, Short(tick));
  }
  for (const double tick : across.Ticks())
    absl::StrAppendFormat(&html, R"(<text x="%.1f" y="206" text-anchor="middle">%s</text>)", x(tick), Short(tick));
  for (const double mark : marks)
    absl::StrAppendFormat(&html, R"(<path class="mark" d="M%.1f %gV%g"/>)", x(mark), kTop, kBottom);
  std::string legend;
  for (size_t i = 0; i < present.size(); ++i) {
    const Curve& curve = curves.by_name.at(present[i]);
    absl::StrAppendFormat(&html, R"(<polyline class="c%d%s" points=")", i, curve.points().size() > 200 ? " dense" : "");
    for (const auto& [step, value] : curve.points()) absl::StrAppendFormat(&html, "%.1f,%.1f ", x(step), y(value));
    html += "\"/>";
    for (size_t j = 0; curve.points().size() <= 30 && j < curve.points().size(); ++j)
      absl::StrAppendFormat(&html, R"(<circle class="c%d" cx="%.1f" cy="%.1f" r="2.5"/>)", i, x(curve.points()[j].step),
                            y(curve.points()[j].value));
    absl::StrAppendFormat(&legend, R"(<span><i class="c%d"></i>%s <b>%s</b></span> )", i, EscapeHtml(present[i]),
                          Short(curve.last()));
  }
  return absl::StrCat(html, "</svg><figcaption>", legend, "</figcaption></figure>\n");
}

}  // namespace dalle2
