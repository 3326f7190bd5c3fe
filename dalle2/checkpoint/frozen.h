// The frozen models that a checkpoint was trained with.
#pragma once

#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "dalle2/config/checkpoint.pb.h"

namespace dalle2 {

// Adds those of `more` whose kind is new. It is an error if one of a known kind is another model. `known_as` and
// `more_as` begin its sentences, as in "the checkpoint was trained with".
absl::Status MergeFrozen(const std::vector<FrozenModel>& more, std::string_view more_as, std::string_view known_as,
                         std::vector<FrozenModel>& known);

std::vector<FrozenModel> FrozenOf(const Manifest& manifest);

}  // namespace dalle2
