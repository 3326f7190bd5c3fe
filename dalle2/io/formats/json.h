#pragma once

#include <string_view>

#include "absl/status/statusor.h"
#include "nlohmann/json.hpp"

namespace dalle2 {

inline constexpr int kDeepestNesting = 64;

// Whether brackets nest deeper than that. Copying or printing such a value would overflow the stack.
bool NestsTooDeeply(std::string_view json);

// An error says where the text is not JSON. Python's NaN and Infinity are read as null.
absl::StatusOr<nlohmann::json> ParseShallowJson(std::string_view text);

}  // namespace dalle2
