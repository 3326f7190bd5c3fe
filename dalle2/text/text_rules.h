// The normalisers and pre-tokenisers of a Hugging Face tokenizer.json. One that is not known is refused by name.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "nlohmann/json.hpp"

namespace dalle2 {

// From a piece of UTF-8 to the pieces that it becomes. Threads may share it.
using TextRule = std::function<std::vector<std::string>(const std::string&)>;

// Both take null for none. They throw nlohmann::json::exception if a field is missing or of another type.
absl::StatusOr<TextRule> ReadNormalizer(const nlohmann::json& json);
absl::StatusOr<TextRule> ReadPreTokenizer(const nlohmann::json& json);

}  // namespace dalle2
