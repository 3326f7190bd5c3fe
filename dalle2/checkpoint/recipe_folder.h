// The folder of a recipe: recipe.textproto, and a run for each stage.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "dalle2/config/config.pb.h"
#include "dalle2/io/file.h"

namespace dalle2 {

inline constexpr std::string_view kRecipeName = "recipe.textproto";

// It is an error if the folder holds a single run. What may be a credential is left out.
absl::Status WriteRecipe(const Path& folder, Recipe recipe);

// The checkpoints that a user means by "A,B,...". A recipe's folder stands for the newest of each stage that has one.
absl::StatusOr<std::vector<Path>> FindCheckpoints(const std::string& list);

}  // namespace dalle2
