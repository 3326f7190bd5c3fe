// T5's SentencePiece model. Text ends with the token 1, and a caption that spells out a special token is only text.
#pragma once

#include <memory>
#include <string_view>

#include "absl/status/statusor.h"
#include "dalle2/text/tokenizer.h"

namespace dalle2 {

// From the bytes of a spiece.model. With `lowercase` it first puts text in lower case, and has another fingerprint.
absl::StatusOr<std::unique_ptr<Tokenizer>> MakeT5Tokenizer(std::string_view model, bool lowercase = false);

}  // namespace dalle2
