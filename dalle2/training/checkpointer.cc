#include "dalle2/training/checkpointer.h"

#include "dalle2/base/status.h"

namespace dalle2 {

void Checkpointer::Resumed(int64_t step) {
  saved_step_ = step;
  if (group_.rank() == 0) NoteSavedStep(folder_, step);
  if (mirror_ != nullptr) mirror_->Start(step);
}

absl::StatusOr<bool> Checkpointer::IsBest(const MonitorState& monitor) {
  RETURN_IF_ERROR(Finish(/*may_fail=*/true));
  return AnyRank(group_, group_.rank() == 0 && monitor.last() < saver_.Best(monitor.metric()).first);
}

absl::Status Checkpointer::Save(Manifest manifest, Pieces share, bool in_background) {
  RETURN_IF_ERROR(Finish(/*may_fail=*/true));
  RETURN_IF_ERROR(CheckFolder());
  saver_.Begin(std::move(manifest), std::move(share), in_background);
  since_save_ = Stopwatch();
  return absl::OkStatus();
}

absl::Status Checkpointer::Finish(bool may_fail) {
  const std::optional<int64_t> step = saver_.pending();
  if (!step) return absl::OkStatus();
  RETURN_IF_ERROR(CheckFolder());
  WaitForMirror();  // It may be reading a checkpoint that is about to be pruned.
  absl::Status status = saver_.Finish();
  if (status.ok()) {
    LOG(INFO) << "Saved " << history_.Folder(*step).string() << ".";
    Resumed(*step);
    return status;
  }
  RETURN_IF_ERROR(CheckFolder());
  const std::string text =
      absl::StrCat("step ", *step, " is not saved: ", status.message(),
                   saved_step_ > 0 ? absl::StrCat(" The checkpoint of step ", saved_step_, " is intact.") : "");
  // A wrong path will not get better.
  if (!may_fail || absl::IsInvalidArgument(status)) return AllReduceStatus(group_, absl::Status(status.code(), text));
  LOG_IF(WARNING, group_.rank() == 0) << text << " Training goes on.";
  return absl::OkStatus();
}

absl::Status Checkpointer::CheckFolder() {
  RETURN_IF_ERROR(OnRankZero(group_, [this] { return claim_.lock->Check(); }));
  if (!AnyRank(group_, group_.rank() == 0 && saved_step_ > 0 && !Exists(history_.Folder(saved_step_))))
    return absl::OkStatus();
  LOG_IF(WARNING, group_.rank() == 0) << history_.Folder(saved_step_).string()
                                      << " is gone, so the run may have no checkpoint until this save is done.";
  saved_step_ = 0;
  return absl::OkStatus();
}

void Checkpointer::WaitForMirror() {
  const absl::Status copied = mirror_ == nullptr ? absl::OkStatus() : mirror_->Wait();
  LOG_IF(WARNING, !copied.ok()) << copied.message();
}

absl::Status Checkpointer::Close(bool wait_for_upload) {
  RETURN_IF_ERROR(Finish(/*may_fail=*/false));
  if (wait_for_upload)
    return OnRankZero(group_, [this] { return mirror_ == nullptr ? absl::OkStatus() : mirror_->Wait(); });
  WaitForMirror();
  return absl::OkStatus();
}

}  // namespace dalle2
