// The recipe that an exported file carries in its metadata, beside Python's config. Python's config cannot hold all our
// settings, such as normalize_image_embeds or the sampler's, so `convert import` takes this one.
#pragma once

#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "dalle2/config/config.pb.h"

namespace dalle2 {

// Keeps each stage's model, encoders, optimizer, EMA, image size, batch size and length. Files are passed on to others,
// so it leaves out where the data was, and where checkpoints and logs went.
Recipe ModelRecipe(const std::vector<Config>& stages);

// Reads such a recipe's text, and keeps no more of it than ModelRecipe does.
absl::StatusOr<Recipe> ParseModelRecipe(std::string_view text);

}  // namespace dalle2
