// Saving and resuming, as things that all ranks do together.
#pragma once

#include <future>
#include <optional>
#include <set>

#include "absl/status/statusor.h"
#include "dalle2/base/torch.h"
#include "dalle2/checkpoint/history.h"
#include "dalle2/config/checkpoint.pb.h"
#include "dalle2/distributed/comm/communicator.h"

namespace dalle2 {

class Saver {
 public:
  Saver(Communicator& group, CheckpointHistory history) : group_(group), history_(std::move(history)) {}

  // Each rank writes its `share` of the state, and adds the lanes in its own manifest's cursor. In the background that
  // takes a copy of the share on the host. The save before must be finished.
  void Begin(Manifest manifest, Pieces share, bool in_background);

  // The step that has been begun and not finished.
  std::optional<int64_t> pending() const { return written_.valid() ? std::optional(manifest_.step()) : std::nullopt; }
  // Whether this rank has written its share. It asks no other rank.
  bool IsWritten() const;
  // Rank 0 commits, then prunes. After an error nothing of this checkpoint is left, and the older ones are untouched.
  absl::Status Finish();

  // On rank 0: the best value of that metric among the run's checkpoints, as a monitor has it, and its step, or -1.
  std::pair<double, int64_t> Best(const std::string& metric);

 private:
  absl::Status Commit(const std::vector<std::string>& parts);
  // Of the checkpoints that Best has seen.
  std::set<std::string> WatchedMetrics() const;

  Communicator& group_;
  const CheckpointHistory history_;
  Manifest manifest_;
  std::future<absl::StatusOr<Manifest>> written_;
  std::map<int64_t, Manifest> summaries_;  // On rank 0, of the manifests that have been read.
};

// Fills `state` from the newest checkpoint that is whole, and sets newer, damaged ones aside. Returns nothing if there
// is no checkpoint, and an error if all are damaged. If the checkpoint has no EMA, those pieces are left as they are.
absl::StatusOr<std::optional<Manifest>> LoadSnapshot(Communicator& group, const CheckpointHistory& history,
                                                     const Pieces& state);

}  // namespace dalle2
