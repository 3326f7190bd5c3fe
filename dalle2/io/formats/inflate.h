#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"

namespace dalle2 {

// Decompresses a gzip or zlib stream. It is an error if the result would have over `most` bytes.
absl::StatusOr<std::string> Inflate(std::string_view compressed, int64_t most);

}  // namespace dalle2
