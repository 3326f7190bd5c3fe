// Where an export may write, so that it destroys neither its own inputs nor a file of the user's.
#pragma once

#include <vector>

#include "absl/status/statusor.h"
#include "dalle2/compat/json_section.h"
#include "dalle2/io/file.h"

namespace dalle2 {

// `inputs` are the checkpoints, and the files or folders of the frozen models that those need.
absl::Status CheckNotAnInput(const Path& out, const std::vector<Path>& inputs);

// The file for the config of the weights in NAME.safetensors. It is NAME.json, or NAME.python.json if the user has
// another NAME.json. A config that was exported with the weights that are about to be replaced may be replaced too.
absl::StatusOr<Path> ChooseConfigFile(const Path& weights, const Json& config);

}  // namespace dalle2
