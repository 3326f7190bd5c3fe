#include "dalle2/tracking/progress.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_format.h"
#include "dalle2/base/logging.h"
#include "dalle2/base/strings.h"

namespace dalle2 {

Progress::Speed Progress::Measure(int64_t step) {
  const double seconds = std::max(std::exchange(interval_, {}).Seconds() - std::exchange(pause_s_, 0), 1e-9);
  const auto steps = static_cast<double>(step - std::exchange(step_, step));
  // The first measurement holds the warm-up, and the second replaces it.
  const double weight = 1.0 / static_cast<double>(std::clamp<int64_t>(measurements_++, 1, 10));
  step_s_ += weight * (seconds / steps - step_s_);
  return {steps * static_cast<double>(batch_) / seconds, std::exchange(data_wait_s_, 0), seconds};
}

void Progress::Print(double loss, double lr, const Speed& speed, bool always) {
  if (!shows_) return;
  shown_ = {.last_step = last_step_,
            .loss = loss,
            .lr = lr,
            .samples_per_s = speed.samples_per_s,
            .data_wait_share = speed.data_wait_s / speed.seconds};
  SetShownStep(step_);
  // It is asked each time, since Ctrl-Z and `bg` or `fg` change the answer.
  if (ProgressBar::CanBeShown()) {
    if (!bar_) bar_.emplace();
    UpdateBar(always);
    return;
  }
  bar_.reset();
  if (!always && since_print_.Seconds() < 2) return;
  since_print_ = {};
  LOG(INFO) << absl::StrFormat("step %d/%d  loss %.4f  lr %.2e  %.1f samples/s  %.0f%% waiting for data  %s left",
                               step_, last_step_, loss, lr, speed.samples_per_s, 100 * shown_.data_wait_share,
                               FormatSeconds(shown_.seconds_left));
}

void Progress::Advance(int64_t step) {
  if (!bar_) return;
  SetShownStep(step);
  UpdateBar(/*always=*/false);
}

void Progress::SetShownStep(int64_t step) {
  shown_.step = step;
  shown_.seconds_left = step_s_ * static_cast<double>(last_step_ - step);
}

void Progress::UpdateBar(bool always) {
  const bool draw = always || since_print_.Seconds() >= 0.1;
  if (draw) since_print_ = {};
  bar_->Set(shown_, draw);
}

}  // namespace dalle2
