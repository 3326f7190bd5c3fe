// Pretrained models from the Hugging Face hub. The cache has the layout of the hub's own clients, so they share it.
#pragma once

#include <functional>
#include <set>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "dalle2/base/environment.h"
#include "dalle2/io/file.h"

namespace dalle2 {

struct Hub {
  // From HF_ENDPOINT, HF_HUB_CACHE, HF_HOME, HF_TOKEN and HF_HUB_OFFLINE.
  static Hub FromEnvironment(const Environment& environment);

  std::string endpoint;
  Path cache;
  std::string token;
  bool offline = false;
};

// From the names of a model's files to those that are needed. None if they are not enough.
using FileChoice = std::function<std::vector<std::string>(const std::set<std::string>& names)>;

// A folder with the chosen files of the model OWNER/NAME. What is in the cache is used without asking the hub, so a
// run does not change when the model does. Otherwise one process downloads and verifies the files while others wait.
absl::StatusOr<Path> FetchModel(const Hub& hub, const std::string& model, const FileChoice& choose);

}  // namespace dalle2
