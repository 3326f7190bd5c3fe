#include "dalle2/tracking/curves.h"

#include <cmath>

namespace dalle2 {

void Curve::Add(int64_t step, double value) {
  constexpr size_t kMost = 1000;
  last_ = value;
  const auto between = [](const Point& a, const Point& b, double share) {
    return Point{std::lerp(a.step, b.step, share), std::lerp(a.value, b.value, share)};
  };
  const Point point = {static_cast<double>(step), value};
  if (in_last_ < each_) {
    points_.back() = between(points_.back(), point, 1 / static_cast<double>(++in_last_));
    return;
  }
  if (points_.size() == kMost) {
    for (size_t i = 0; i < kMost / 2; ++i) points_[i] = between(points_[2 * i], points_[2 * i + 1], 0.5);
    points_.resize(kMost / 2);
    each_ *= 2;
  }
  points_.push_back(point);
  in_last_ = 1;
}

void Curves::Add(const LoggedStep& logged) {
  const auto value = [&](const char* name) { return logged.values.contains(name) ? logged.values.at(name) : NAN; };
  const double samples = value("samples") - (by_name.contains("samples") ? by_name["samples"].last() : 0);
  if (const double share = value("data_wait_s") * value("samples_per_s") / samples; std::isfinite(share))
    by_name["data_wait_share"].Add(logged.step, std::clamp(share, 0.0, 1.0));
  for (const auto& [name, number] : logged.values) by_name[name].Add(logged.step, number);
  if (logged.values.contains("val_loss")) ema_is_off = !logged.values.contains("val_loss_ema");
  step = logged.step;
}

}  // namespace dalle2
