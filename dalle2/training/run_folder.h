// The output folder: whose run it holds, and that only one job writes to it. Only rank 0 uses this.
#pragma once

#include <optional>

#include "absl/status/statusor.h"
#include "dalle2/config/config.pb.h"
#include "dalle2/io/file.h"

namespace dalle2 {

// Creates the folder and locks it until the result is destroyed, or the process ends in any way.
absl::StatusOr<File> LockRunFolder(const Path& folder);

// The null GPU's results are meaningless, so they must never continue or replace real ones. This marks a folder that
// the null GPU writes to. It refuses the null GPU a folder with real results, and a real device a marked folder.
absl::Status KeepNullGpuApart(const Path& folder, bool holds_results, bool on_null_gpu);

// The config of the run that the folder holds, if that has got as far as logging or saving a step.
absl::StatusOr<std::optional<Config>> ConfigOfRun(const Path& folder);

// Sets the global batch size if the config gives it by rank. Then it checks that the parallel layout works on `ranks`,
// and that the config may resume a run that had the config `earlier`. `folder` names that run in errors.
absl::Status ResolveAndCheckConfig(Config& config, std::optional<Config> earlier, int ranks, const Path& folder);

absl::Status WriteResolvedConfig(const Path& folder, Config config);

}  // namespace dalle2
