// `convert import`: turns a Python trainer's weights into runs that `sample` can use and `train` can resume.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "dalle2/config/config.pb.h"
#include "dalle2/io/file.h"

namespace dalle2 {

struct ImportOptions {
  Path from;
  Path config;  // May be empty.
  std::vector<std::string> overrides;
  Path out;
  std::string build;  // For the manifests.
  // Loads `config`, with the overrides. It is called only if the weights do not carry their own config.
  std::function<absl::StatusOr<Recipe>()> load_recipe;
};

// Nothing is written until all stages have been read.
absl::Status ImportWeights(const ImportOptions& options);

}  // namespace dalle2
