// Runs a recipe's stages in order, each in DIR/NAME/. A single config runs in DIR itself.
#pragma once

#include <vector>

#include "absl/status/statusor.h"
#include "dalle2/training/trainer.h"

namespace dalle2 {

// All that can be checked of `stages`, which are those that will run, without data or weights.
absl::Status CheckStages(const Recipe& recipe, const std::vector<Recipe::Stage>& stages);

// It ends with the first stage that is not done.
absl::StatusOr<Ending> TrainStages(const Recipe& recipe, const std::vector<Recipe::Stage>& stages, const Job& job,
                                   const RunOptions& options);

// Samples the recipe's prompts, if it has any, into DIR/samples/prompts/N.png and the grid DIR/samples/prompts.png.
absl::Status SampleRecipePrompts(const Recipe& recipe, const Job& job, const Path& folder);

}  // namespace dalle2
