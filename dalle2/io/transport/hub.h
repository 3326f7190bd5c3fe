// Pretrained models from the Hugging Face hub. The cache has the layout of the hub's own clients, so they share it.
#pragma once

#include <functional>
#include <set>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "dalle2/io/transport/hub_settings.h"

namespace dalle2 {

// From the names of a model's files to those that are needed. None if they are not enough.
using FileChoice = std::function<std::vector<std::string>(const std::set<std::string>& names)>;

// A folder with the chosen files of the model OWNER/NAME. A model in the cache stays at its commit, so a run does not
// change when the model does. One process downloads and verifies what is missing while the others wait.
absl::StatusOr<Path> FetchModel(const Hub& hub, const std::string& model, const FileChoice& choose);

}  // namespace dalle2
