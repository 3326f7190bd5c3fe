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
  // What the model's other files name. It is for a file with no stamp whose keys leave the mathematics open.
  std::optional<Version> presumed = {};
};

// Checks the file, which is `options.from`, against its config. The result reads its tensors from `file`, which must
// outlive it. Nothing is written.
absl::StatusOr<ImportedRuns> ReadRuns(const absl::StatusOr<TorchFile>& file, const ImportOptions& options);

// A stage of the recipe that the file holds.
struct HeldStage {
  int index;      // In the recipe.
  int64_t place;  // Among those of its family.
};

// As ReadRuns, for some stages of a recipe that is valid and has its overrides.
absl::StatusOr<ImportedRuns> ReadHeldStages(const TorchFile& file, const Recipe& recipe,
                                            const std::vector<HeldStage>& held, const ImportOptions& options);

// The config in that file, with the defaults and the mathematics of that version of its Python trainer.
absl::StatusOr<Recipe> RecipeAsOf(const Version& version, const Path& config,
                                  const std::vector<std::string>& overrides);

// ReadRuns, and then WriteRuns of write_run.h. `build` is for the manifests.
absl::Status ImportWeights(const ImportOptions& options, const std::string& build);

}  // namespace dalle2
