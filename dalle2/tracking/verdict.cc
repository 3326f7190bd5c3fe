#include "dalle2/tracking/verdict.h"

#include <cmath>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "dalle2/base/strings.h"

namespace dalle2 {
namespace {

using Trend = Verdict::Trend;
using Points = std::vector<Curve::Point>;

constexpr size_t kFewestPoints = 4;

// Of the points whose steps are in [first, last].
double MeanOver(const Points& points, double first, double last) {
  double sum = 0;
  double count = 0;
  for (const auto& [step, value] : points) {
    if (step < first || step > last) continue;
    sum += value;
    ++count;
  }
  return sum / count;
}

// The deviation of the later half's points from a smooth line.
double Scatter(const Points& points) {
  std::vector<double> bends;
  for (size_t i = std::max<size_t>(points.size() / 2, 1); i + 1 < points.size(); ++i)
    bends.push_back(std::abs(points[i - 1].value - 2 * points[i].value + points[i + 1].value));
  if (bends.size() < 3) return 0;
  std::ranges::sort(bends);
  return bends[bends.size() / 2] / (0.6745 * std::sqrt(6));
}

struct Finding {
  Trend trend;
  std::string reason;
};

Finding TrendOf(const Curves& curves, const std::string& name, bool higher_is_better) {
  const Points& points = curves.by_name.at(name).points();
  const double sign = higher_is_better ? -1 : 1;
  const size_t width = std::max<size_t>(points.size() / 5, 1);
  const auto cost = [&](size_t first) {
    return sign * MeanOver(points, points[first].step, points[first + width - 1].step);
  };
  const auto step = [&](size_t first) { return WithCommas(std::llround(points[first + width / 2].step)); };
  const size_t now = points.size() - width;
  size_t best = 0;
  for (size_t first = 1; first <= now; ++first) best = cost(first) < cost(best) ? first : best;
  const double noise = 3 * Scatter(points) * std::sqrt(2 / static_cast<double>(width));
  const auto compared = [&](size_t then) {
    return absl::StrFormat("%s was %.4g around step %s, and is %.4g now", name, sign * cost(then), step(then),
                           sign * cost(now));
  };

  if (cost(now) - cost(best) > std::max(0.02 * std::abs(cost(best)), noise)) {
    const Points loss = curves.by_name.contains("loss") ? curves.by_name.at("loss").points() : Points();
    // With the span before each, as a single measurement has no span of its own.
    const auto loss_at = [&](size_t first) {
      return MeanOver(loss, first == 0 ? 0 : points[first - 1].step, points[first + width - 1].step);
    };
    if (loss_at(now) < loss_at(best))
      return {Trend::kOverfitting,
              compared(best) +
                  ", while the training loss went on falling. Use a checkpoint from then, or train on more data."};
    return {Trend::kWorsening, compared(best) +
                                   ", and the training loss has not fallen either. Go back to a checkpoint from then, "
                                   "with a lower learning rate: `dalle2 train --from` does that."};
  }
  if (cost(now - width) - cost(now) > std::max(0.01 * std::abs(cost(now)), noise))
    return {Trend::kImproving, compared(now - width) + "."};
  return {Trend::kLevel, compared(now - width) + ", which is within 1% or within its scatter."};
}

std::string LoaderVerdict(const Curves& curves) {
  if (!curves.by_name.contains("data_wait_share")) return "";
  const Points& points = curves.by_name.at("data_wait_share").points();
  const double share = MeanOver(points, points[points.size() * 4 / 5].step, INFINITY);
  if (share < 0.1)
    return absl::StrFormat("The loader keeps up: the run waits for data %.0f%% of the time.", 100 * share);
  return absl::StrFormat(
      "The loader is holding the run back: it waits for data %.0f%% of the time. Raise data.threads, or shrink and "
      "pack the images with `dalle2 convert shards --resize`.",
      100 * share);
}

}  // namespace

Verdict AssessRun(const Curves& curves, const std::string& metric, bool higher_is_better) {
  const auto usable = [&](const std::string& name) {
    return curves.by_name.contains(name) && curves.by_name.at(name).points().size() >= kFewestPoints;
  };
  const std::string loss = usable("val_loss_ema") && !curves.ema_is_off ? "val_loss_ema" : "val_loss";
  const std::vector<std::pair<std::string, bool>> choices = {
      {metric, higher_is_better}, {"fd_dinov2", false}, {"fid", false}, {"kid", false},
      {"clip_score", true},       {loss, false}};
  const auto chosen = std::ranges::find_if(choices, [&](const auto& choice) { return usable(choice.first); });
  if (chosen == choices.end()) {
    return {Trend::kTooEarly, "It is too early to say how the run is going.",
            "That takes four measurements on held-out samples. validation.every_steps sets how often there is one.",
            LoaderVerdict(curves)};
  }
  auto [trend, reason] = TrendOf(curves, chosen->first, chosen->second);
  if (trend == Trend::kImproving && usable(loss) && TrendOf(curves, loss, false).trend != Trend::kImproving)
    reason += " The validation loss has stopped falling, which is no reason to stop.";
  if (trend == Trend::kLevel) {
    reason += chosen->first == loss ? " Images often go on improving after the loss has levelled off: look at the "
                                      "samples, or let evaluate.fd_dinov2 measure them."
                                    : " Stop, or go on with a lower learning rate and --amend.";
  }
  const std::map<Trend, std::string> headlines = {{Trend::kImproving, "The run is still improving."},
                                                  {Trend::kLevel, "The run has levelled off."},
                                                  {Trend::kOverfitting, "The run is overfitting."},
                                                  {Trend::kWorsening, "The run is getting worse."}};
  return {trend, headlines.at(trend), reason, LoaderVerdict(curves)};
}

}  // namespace dalle2
