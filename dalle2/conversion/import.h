// `convert import`: turns a Python trainer's weights into runs that `sample` can use and `train` can resume.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "dalle2/families/python_format.h"
#include "dalle2/io/file.h"

namespace dalle2 {

struct ImportOptions {
  Path from;
  Path config;  // If empty, the file must hold its own.
  std::vector<std::string> overrides;
  Path out;
  std::optional<Version> saved_by;  // It overrules the file's stamp.
  // For a file with no stamp whose keys leave the mathematics open. Without it such a file is refused.
  std::optional<Version> presumed = {};
};

// Checks the file, which is `options.from`, against its config. The result reads its tensors from `file`, which must
// outlive it. Nothing is written.
absl::StatusOr<ImportedRuns> ReadRuns(const absl::StatusOr<TorchFile>& file, const ImportOptions& options);

// Gives each stage the mathematics of that version of its Python trainer.
absl::Status AdaptRecipe(const Version& version, Recipe& recipe);

// ReadRuns, and then WriteRuns of write_run.h. `build` is for the manifests.
absl::Status ImportWeights(const ImportOptions& options, const std::string& build);

}  // namespace dalle2
