// The stages of the recipe that a dalle2-laion inference config becomes.
#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "dalle2/compat/json_section.h"
#include "dalle2/conversion/laion_config.h"

namespace dalle2 {

// One for each of `source.stages`, from the source's training config. They keep its model, its optimizer, its batch
// size and its augmentation. They leave out what only its authors can use: their data and all that is counted in it,
// their metrics and their trackers. `clip`, unless it is empty, takes the place of the training config's.
absl::StatusOr<std::vector<Recipe::Stage>> StagesOfSource(const LaionSource& source, Json training,
                                                          const std::string& clip, std::vector<std::string>& notes);

// An error unless each upsampler enlarges the size that the stage before it generates.
absl::Status CheckSizesFollow(const Recipe& recipe);

}  // namespace dalle2
