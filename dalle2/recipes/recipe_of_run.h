// Which config `train` and `launch` go by, if the command line gives none.
#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "dalle2/config/config.pb.h"
#include "dalle2/training/run_options.h"

namespace dalle2 {

// As LoadRecipe. With no `file` it takes the config of the run in the options' folder, or else that of the run which
// they branch from or replay, or else the demo. The folder is empty if the user has named none.
absl::StatusOr<Recipe> LoadRecipeOfRun(const Path& file, const RunOptions& options,
                                       const std::vector<std::string>& overrides, std::vector<std::string>& notes);

}  // namespace dalle2
