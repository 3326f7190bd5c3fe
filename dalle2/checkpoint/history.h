// A run's checkpoints, DIR/checkpoints/step_N. A folder gets that name only once it is whole, and loses it before it is
// deleted, so a kill at any moment leaves only whole checkpoints.
#pragma once

#include <cstdint>
#include <functional>
#include <vector>

#include "absl/status/statusor.h"
#include "dalle2/io/file.h"

namespace dalle2 {

class CheckpointHistory {
 public:
  explicit CheckpointHistory(const Path& run_folder) : root_(run_folder / "checkpoints") {}

  // Newest first.
  absl::StatusOr<std::vector<int64_t>> Steps() const;
  Path Folder(int64_t step) const;

  // A checkpoint is written into Draft, between Begin and Commit. Begin also clears what a kill left behind.
  Path Draft() const { return root_ / ".draft"; }
  absl::Status Begin() const;
  absl::Status Commit(int64_t step) const;

  // Deletes all but the newest `keep`, of which 0 keeps all, and those that are `wanted`.
  absl::Status Prune(int keep, const std::function<bool(int64_t step)>& wanted) const;
  // Makes DIR/best a link to that checkpoint, or with -1 removes the link.
  void MarkBest(int64_t step) const;
  // Renames a damaged checkpoint, which its owner may still want to look at. Returns the new name.
  absl::StatusOr<Path> SetAside(int64_t step) const;

 private:
  Path root_;
};

// The checkpoint that a user means by `path`: that folder, or the newest of a run's.
absl::StatusOr<Path> FindCheckpoint(const Path& path);

// The path that a config of the run in `run_folder` means by `name`. "stage:NAME" is a folder beside the run's own.
Path ResolveStage(std::string_view name, const Path& run_folder);

}  // namespace dalle2
