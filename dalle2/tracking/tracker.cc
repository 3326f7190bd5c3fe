#include "dalle2/tracking/tracker.h"

#include <thread>

#include "dalle2/base/logging.h"
#include "dalle2/base/status.h"
#include "dalle2/tracking/progress.h"

namespace dalle2 {

Tracker::Tracker(const Path& run_folder, const TrackerConfig& config)
    : folder_(run_folder), config_(config), reader_(run_folder), report_(run_folder) {
  if (config.has_wandb()) wandb_.emplace(run_folder, config.wandb());
  thread_ = std::thread([this] {
    try {
      Follow();
    } catch (const std::exception& error) {
      LOG(WARNING) << "the report and TensorBoard's events end here: " << error.what();
    }
  });
}

void Tracker::Close(bool patient) {
  if (!thread_.joinable()) return;
  closing_.Notify();
  thread_.join();
  if (wandb_) wandb_->Finish(patient ? 20 : 0);
}

void Tracker::Abandon() {
  abandoned_ = true;
  Close(/*patient=*/false);
}

void Tracker::KeepEventsIf(const absl::Status& status) {
  if (status.ok()) return;
  LOG(WARNING) << "TensorBoard gets no more until the next start: " << status.message();
  events_.reset();
}

bool Tracker::Read(bool to_the_end) {
  const bool any = reader_.Read(to_the_end, [&](const LoggedStep& logged) {
    report_.Add(logged);
    if (events_) KeepEventsIf(events_->Add(logged));
  });
  if (events_ && any) events_->AddChanges(ChangesOf(RunEvents(folder_)));
  if (events_) KeepEventsIf(events_->Flush());
  return any;
}

void Tracker::Follow() {
  if (config_.tensorboard()) {
    absl::StatusOr<TensorboardLog> events = TensorboardLog::Open(folder_);
    KeepEventsIf(events.status());
    if (events.ok()) events_ = *std::move(events);
  }
  Stopwatch since_report;
  double pause = 0;
  bool news = true;
  for (bool last = false; !last;) {
    last = closing_.WaitForNotificationWithTimeout(absl::Seconds(2));
    if (abandoned_) return;
    news = Read(last) || news;
    if (wandb_) wandb_->Poll();
    const bool due = last || (news && since_report.Seconds() >= pause);
    if (!config_.report() || !due) continue;
    const Stopwatch cost;
    if (const absl::Status written = WriteFileAtomically(folder_ / "report.html", report_.Html()); !written.ok()) {
      LOG_FIRST_N(WARNING, 1) << "the report is not up to date: " << written.message();
    }
    // So that it takes a hundredth of a core at most.
    pause = std::clamp(100 * cost.Seconds(), 10.0, 600.0);
    since_report = Stopwatch();
    news = false;
  }
}

}  // namespace dalle2
