// A BPE of Hugging Face's `tokenizers`, as DALLE-pytorch uses it: with no tokens added before or after the text.
#pragma once

#include <memory>
#include <string_view>

#include "absl/status/statusor.h"
#include "dalle2/text/tokenizer.h"

namespace dalle2 {

// From the text of a tokenizer.json.
absl::StatusOr<std::unique_ptr<Tokenizer>> MakeBpeTokenizer(std::string_view json);

}  // namespace dalle2
