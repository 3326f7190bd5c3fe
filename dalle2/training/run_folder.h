// The output folder: whose run it holds, and that only one job writes to it. Only rank 0 uses this.
#pragma once

#include <optional>

#include "absl/status/statusor.h"
#include "dalle2/config/checkpoint.pb.h"
#include "dalle2/io/file.h"

namespace dalle2 {

inline constexpr std::string_view kResolvedConfigName = "resolved_config.textproto";

// Only one job writes to a folder. The lock lasts until it is destroyed, or the process ends in any way.
class RunFolderLock {
 public:
  // It creates the folder, which the user has named with `flag`.
  static absl::StatusOr<RunFolderLock> Take(const Path& folder, std::string_view flag = "--output_dir");

  // An error if the folder has been deleted, moved or taken over since. Nothing may be written to its path then.
  absl::Status Check() const;

 private:
  RunFolderLock(File folder, File lock) : folder_(std::move(folder)), lock_(std::move(lock)) {}

  File folder_;  // While it is open, no other folder can get its inode.
  File lock_;
};

// The null GPU's results are meaningless, so they must never continue or replace real ones. This marks a folder that
// the null GPU writes to. It refuses the null GPU a folder with real results, and a real device a marked folder.
absl::Status KeepNullGpuApart(const Path& folder, bool holds_results, bool on_null_gpu);

// Of the newest checkpoint whose manifest is whole.
absl::StatusOr<std::optional<Manifest>> NewestManifest(const Path& folder);

// An error if the run has saved and now has no checkpoint, since starting anew would erase its metrics. It warns if
// only the newest are gone.
absl::Status CheckCheckpointsAreThere(const Path& folder);
// Notes a save for that check.
void NoteSavedStep(const Path& folder, int64_t step);

// The config of the run that the folder holds, after its last amendment, if it has got as far as logging or saving a
// step.
absl::StatusOr<std::optional<Config>> ConfigOfRun(const Path& folder);

// Sets data.order_version, and the global batch size if the config gives it by rank. Then it checks that the parallel
// layout works on `ranks`, and that the config may resume a run that had the config `earlier`. With `amend`, the keys
// that are marked may_amend may differ too. `folder` names that run in errors.
absl::Status ResolveAndCheckConfig(Config& config, std::optional<Config> earlier, int ranks, const Path& folder,
                                   bool amend = false);

// Whether the parallel layout and the batch work on this many ranks.
bool CanTrainOn(Config config, int ranks);

// A run's name in trackers.
std::string NewRunId();

// `given` is the config as the user wrote it. What `resolved` adds to that goes into the file as comments.
absl::Status WriteResolvedConfig(const Path& folder, Config given, Config resolved);

}  // namespace dalle2
