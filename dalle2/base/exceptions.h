// Libraries throw, and we return statuses.
#pragma once

#include <exception>

#include "absl/status/status.h"

namespace dalle2 {

// The exception's message, without the stack trace that LibTorch adds. Running out of memory, on the host or on a GPU,
// gives absl::ResourceExhaustedError.
absl::Status FromException(const std::exception& error);

}  // namespace dalle2
