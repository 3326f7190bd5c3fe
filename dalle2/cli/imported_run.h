#pragma once

#include <vector>

#include "absl/status/statusor.h"
#include "dalle2/compat/python_weights.h"
#include "dalle2/config/checkpoint.pb.h"

namespace dalle2 {

struct ImportedStage {
  Path folder;
  Config config;
  Imported imported;
  std::vector<FrozenModel> frozen = {};
};

// Refuses a folder that holds a run.
absl::Status CheckUnused(const Path& folder);

// As a run with one checkpoint.
absl::Status WriteRun(ImportedStage stage);

// The network's weights in a checkpoint, and what Python needs to know of it.
absl::StatusOr<std::pair<ModelLayout, TensorMap>> ReadForExport(const Path& checkpoint, bool averaged);

}  // namespace dalle2
