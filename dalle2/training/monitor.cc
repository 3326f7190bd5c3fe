#include "dalle2/training/monitor.h"

#include <cmath>

#include "absl/strings/str_join.h"
#include "dalle2/base/status.h"
#include "dalle2/metrics/feature_extractor.h"

namespace dalle2 {
namespace {

// What the run measures, each with whether higher is better.
std::map<std::string, bool> Measured(const Task& task) {
  std::map<std::string, bool> all = ConfiguredScores(task.config.evaluate());
  if (task.config.validation().samples() == 0) return all;
  all["val_loss"] = false;
  if (task.config.ema().enabled()) all["val_loss_ema"] = false;
  for (const auto& [name, higher] : task.score_names) all["val_" + name] = higher;
  return all;
}

}  // namespace

absl::StatusOr<PlateauMonitor> PlateauMonitor::Create(const Task& task) {
  const Config& config = task.config;
  PlateauMonitor monitor;
  const StoppingConfig& stopping = monitor.config_ = config.stopping();
  const std::string usual = config.ema().enabled() ? "val_loss_ema" : "val_loss";
  const std::string metric = stopping.has_metric() ? stopping.metric() : usual;
  const std::map<std::string, bool> measured = Measured(task);
  if (!measured.contains(metric) &&
      (stopping.has_metric() || stopping.patience() > 0 || stopping.has_plateau() || config.checkpoint().keep_best())) {
    const auto name = [](std::string* out, const auto& entry) { *out += entry.first; };
    return BadInput(
        "stopping.metric is ", metric, ", which this run does not measure. ",
        measured.empty() ? "" : "Give one of " + absl::StrJoin(measured, ", ", name) + ". ",
        "The val_ ones need validation.samples to be above 0, and a score needs its section, as in evaluate.fid={}.");
  }
  monitor.state_.set_metric(metric);
  monitor.higher_is_better_ = measured.contains(metric) && measured.at(metric);
  if (config.optimizer().lr() > 0) monitor.least_scale_ = stopping.plateau().min_lr() / config.optimizer().lr();
  return monitor;
}

void PlateauMonitor::Resume(const MonitorState& saved) {
  if (saved.metric() == state_.metric()) state_ = saved;
  if (saved.has_lr_scale()) state_.set_lr_scale(saved.lr_scale());
}

void PlateauMonitor::ForgetGains() {
  state_.clear_gain();
  state_.set_stale(0);
  state_.set_plateau(0);
}

bool PlateauMonitor::Observe(int64_t step, double value) {
  if (step <= state_.last_step()) return false;
  const double cost = higher_is_better_ ? -value : value;
  state_.set_last_step(step);
  state_.set_last(std::isfinite(cost) ? cost : INFINITY);
  const bool gains = std::isfinite(cost) &&
                     (!state_.has_gain() || cost < state_.gain() - config_.min_change() * std::abs(state_.gain()));
  if (gains) {
    state_.set_gain(cost);
    state_.set_gain_step(step);
  }
  state_.set_stale(gains ? 0 : state_.stale() + 1);
  state_.set_plateau(gains || state_.cooldown() > 0 ? 0 : state_.plateau() + 1);
  state_.set_cooldown(std::max(state_.cooldown() - 1, 0));
  const StoppingConfig::Plateau& plateau = config_.plateau();
  if (!config_.has_plateau() || state_.plateau() < plateau.patience() || state_.lr_scale() <= least_scale_)
    return false;
  state_.set_lr_scale(std::max(state_.lr_scale() * plateau.factor(), least_scale_));
  state_.set_plateau(0);
  state_.set_cooldown(plateau.cooldown());
  return true;
}

}  // namespace dalle2
