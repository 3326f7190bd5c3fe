#include "dalle2/base/exceptions.h"

#include <new>

#include "absl/strings/match.h"
#include "dalle2/base/status.h"

namespace dalle2 {

absl::Status FromException(const std::exception& error) {
  if (dynamic_cast<const std::bad_alloc*>(&error) != nullptr) return absl::ResourceExhaustedError("out of memory.");
  std::string_view text = error.what();
  text = text.substr(0, text.find("\nException raised from"));
  const bool is_of_memory = absl::StrContains(text, "allocate memory") || absl::StrContains(text, "out of memory");
  return is_of_memory ? absl::ResourceExhaustedError(text) : Failure(text);
}

}  // namespace dalle2
