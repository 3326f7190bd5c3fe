#include "dalle2/training/evaluations.h"

#include <cmath>

#include "absl/strings/match.h"
#include "absl/strings/str_format.h"
#include "dalle2/base/status.h"

namespace dalle2 {
namespace {

std::optional<double> ValueOf(const Metrics& metrics, std::string_view name) {
  const auto found = std::ranges::find(metrics, name, &Metrics::value_type::first);
  return found == metrics.end() ? std::nullopt : std::optional(std::get<double>(found->second));
}

std::string Headlines(const Metrics& metrics) {
  std::string line;
  for (const auto& [name, value] : metrics) {
    if (!absl::StrContains(name, "_noise_") && !name.ends_with("_std"))
      absl::StrAppendFormat(&line, "  %s %.4f", name, std::get<double>(value));
  }
  return line;
}

}  // namespace

void Evaluations::Result::AddTo(Manifest& manifest) const {
  if (val_loss && std::isfinite(*val_loss)) manifest.set_val_loss(*val_loss);
  if (val_loss && live_val_loss) manifest.set_live_val_loss(*live_val_loss);
  if (!status.ok()) manifest.set_unevaluated(true);
}

bool Evaluations::has_scores() const { return !ConfiguredScores(config_.evaluate()).empty(); }

Evaluations::Result Evaluations::RunIfDue(int64_t step, bool validates, bool is_saved) {
  Result result;
  if (!validates && !GridIsDue(step) && !ScoresAreDue(step)) return result;
  const Stopwatch time;
  Metrics metrics;
  result.status = Run(step, validates, is_saved, metrics, result);
  if (!result.status.ok()) return result;

  if (validates) since_validation_ = Stopwatch();
  const bool has_ema = config_.ema().enabled();
  result.val_loss = ValueOf(metrics, has_ema ? "val_loss_ema" : "val_loss");
  if (has_ema) result.live_val_loss = ValueOf(metrics, "val_loss");
  metrics.emplace_back(kEvaluationTime, time.Seconds());
  record_.AddEvaluation(step, metrics);
  return result;
}

// If early stopping ends the run, it also runs the final evaluations.
absl::Status Evaluations::Run(int64_t step, bool validates, bool is_saved, Metrics& metrics, Result& result) {
  if (validates) RETURN_IF_ERROR(evaluator_.AddLosses(Split::kVal, metrics));
  if (ScoresAreDue(step)) RETURN_IF_ERROR(evaluator_.AddScores(metrics));
  ASSIGN_OR_RETURN(result.wants_save, WatchForPlateau(step, is_saved, metrics));

  const bool last = step == plan_.last_step() || monitor_.out_of_patience();
  if (last && has_scores() && !ScoresAreDue(step)) RETURN_IF_ERROR(evaluator_.AddScores(metrics));
  if (last && !validates) RETURN_IF_ERROR(evaluator_.AddLosses(Split::kVal, metrics));
  if (last) RETURN_IF_ERROR(evaluator_.AddLosses(Split::kTest, metrics));

  const bool writes_grid = GridIsDue(step) || (last && evaluator_.has_grid());
  if (writes_grid) RETURN_IF_ERROR(evaluator_.WriteGrid(GridFile(folder_, step)));
  record_.AddCaptions(step, evaluator_.grid_captions());
  LOG(INFO) << "step " << step << Headlines(metrics) << (writes_grid ? "  " + GridFile(folder_, step).string() : "");
  return absl::OkStatus();
}

// Gives the watched metric to the monitor, which may lower the learning rate or end the run. Returns whether the step
// should be saved.
absl::StatusOr<bool> Evaluations::WatchForPlateau(int64_t step, bool is_saved, const Metrics& metrics) {
  const MonitorState& state = monitor_.state();
  // Only rank 0 has the scores.
  const auto exact_text = [&] {
    const std::optional<double> value = ValueOf(metrics, state.metric());
    return value ? absl::StrFormat("%a", *value) : "";
  };
  ASSIGN_OR_RETURN(const std::string text, FromRankZero(group_, exact_text));
  if (text.empty()) return false;

  const bool has_lowered_rate = monitor_.Observe(step, std::strtod(text.c_str(), nullptr));
  const std::string stalled = absl::StrCat(state.metric(), " has not improved since step ", state.gain_step());
  if (has_lowered_rate) {
    record_.AddRemark(
        step, absl::StrFormat("%s, so the learning rate is now %g of its schedule's.", stalled, state.lr_scale()));
  }
  if (monitor_.out_of_patience()) {
    record_.AddRemark(step, stalled + ", so the run ends early. A higher stopping.patience lets it go on.");
  }
  if (!config_.checkpoint().keep_best() || is_saved) return monitor_.out_of_patience();
  ASSIGN_OR_RETURN(const bool is_best, checkpoints_.IsBest(state));
  return is_best || monitor_.out_of_patience();
}

}  // namespace dalle2
