#pragma once

#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "nlohmann/json.hpp"

namespace dalle2 {

inline constexpr int kDeepestNesting = 64;

// Whether brackets nest deeper than that. Copying or printing such a value would overflow the stack.
bool NestsTooDeeply(std::string_view json);

// Rewrites what Python's json.dumps allows and JSON does not. Half of a surrogate pair, as a caption that was cut
// inside an emoji has, becomes U+FFFD. NaN and Infinity become null, or with `quote_non_finite` strings.
std::string AsStrictJson(std::string_view text, bool quote_non_finite);

// An error says where the text is not JSON. It reads all that Python writes.
absl::StatusOr<nlohmann::json> ParseShallowJson(std::string_view text);

// These read whole numbers, such as 4 or 4.0. Like nlohmann's `get`, they throw nlohmann::json::exception for another
// type. They also throw for a fraction or a number out of range, which `get` would truncate.
int GetInt(const nlohmann::json& value);
int64_t GetInt64(const nlohmann::json& value);
std::vector<int64_t> GetInt64List(const nlohmann::json& list);

// Whether a \uXXXX escape is half of a pair, as in a caption that was cut inside an emoji.
bool HasLoneSurrogates(std::string_view text);

}  // namespace dalle2
