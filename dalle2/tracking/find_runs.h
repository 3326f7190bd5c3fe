// From what a user types to the folders of runs, and back to short names.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "dalle2/io/file.h"
#include "dalle2/tracking/metrics_reader.h"

namespace dalle2 {

// The folders in "A,B,...". A comma is part of a name where a folder of that name exists.
absl::StatusOr<std::vector<Path>> SplitFolders(const std::string& list);

bool IsRecipeFolder(const Path& folder);

// Replaces each recipe's folder with those of its stages that have started. It is an error if a run occurs twice.
absl::StatusOr<std::vector<Path>> FindRuns(const std::vector<Path>& folders);

// The last parts of each path: as few as tell all of the paths apart.
std::vector<std::string> ShortNames(const std::vector<Path>& folders);

// It is an error if the run has logged no step.
absl::Status ReadAllMetrics(const Path& run_folder, const std::function<void(const LoggedStep&)>& visit);

}  // namespace dalle2
