// A run's saves: they go on in the background, are copied to the mirror, and may fail without ending the run.
#pragma once

#include "absl/status/statusor.h"
#include "dalle2/checkpoint/mirror.h"
#include "dalle2/tracking/progress.h"
#include "dalle2/training/snapshots.h"
#include "dalle2/training/startup.h"

namespace dalle2 {

// All ranks call each method, in the same order.
class Checkpointer {
 public:
  // `claim` must outlive it.
  Checkpointer(Communicator& group, const Path& run_folder, Claim& claim)
      : group_(group),
        folder_(run_folder),
        history_(run_folder),
        saver_(group, history_),
        claim_(claim),
        mirror_(claim.mirror ? &*claim.mirror : nullptr) {}

  const CheckpointHistory& history() const { return history_; }
  // Of the newest checkpoint that is whole. 0 if there is none.
  int64_t saved_step() const { return saved_step_; }
  const Stopwatch& since_save() const { return since_save_; }

  // The run goes on from the checkpoint of this step.
  void Resumed(int64_t step);
  // Whether no checkpoint is as good as the monitor's last measurement.
  absl::StatusOr<bool> IsBest(const MonitorState& monitor);

  // Finishes the save before, and begins this one.
  absl::Status Save(Manifest manifest, Pieces share, bool in_background);
  // Whether this rank is still writing its part of a save. It asks no other rank.
  bool IsWriting() const { return saver_.pending() && !saver_.IsWritten(); }
  // Commits the pending save, if there is one. It waits for any rank that is still writing.
  absl::Status Commit() { return Finish(/*may_fail=*/true); }
  // Waits for the pending save, and for the mirror. Only here is a full disk an error, and with `wait_for_upload` a
  // failed upload.
  absl::Status Close(bool wait_for_upload);

 private:
  absl::Status Finish(bool may_fail);
  absl::Status CheckFolder();
  void WaitForMirror();

  Communicator& group_;
  const Path folder_;
  const CheckpointHistory history_;
  Saver saver_;
  const Claim& claim_;
  Mirror* mirror_;  // Null but on rank 0 of a run that has one.
  int64_t saved_step_ = 0;
  Stopwatch since_save_;
};

}  // namespace dalle2
