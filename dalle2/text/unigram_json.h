// `transformers` 5 saves T5's tokenizer only as a tokenizer.json, which holds all that its spiece.model did.
#pragma once

#include <string>
#include <string_view>

#include "absl/status/statusor.h"

namespace dalle2 {

// From the text of such a file to the bytes of a spiece.model.
absl::StatusOr<std::string> SentencePieceModelOf(std::string_view tokenizer_json);

}  // namespace dalle2
