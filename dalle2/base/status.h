// Errors are absl::Status values. The user's own mistakes are made by BadInput, and end a command with status 2.
#pragma once

#include <string_view>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"

#define RETURN_IF_ERROR(expression)                                                             \
  do {                                                                                          \
    if (::absl::Status dalle2_status = (expression); !dalle2_status.ok()) return dalle2_status; \
  } while (false)

#define DALLE2_JOIN_TOKENS(a, b) a##b
#define DALLE2_JOIN(a, b) DALLE2_JOIN_TOKENS(a, b)

// NOLINTBEGIN(bugprone-macro-parentheses): `target` may be a declaration.
#define ASSIGN_OR_RETURN(target, expression)                                                \
  auto DALLE2_JOIN(result_, __LINE__) = (expression);                                       \
  if (!DALLE2_JOIN(result_, __LINE__).ok()) return DALLE2_JOIN(result_, __LINE__).status(); \
  target = *std::move(DALLE2_JOIN(result_, __LINE__))
// NOLINTEND(bugprone-macro-parentheses)

namespace dalle2 {

// A bad flag, config or data. Say what is wrong, where, and what to do.
template <typename... Parts>
absl::Status BadInput(const Parts&... parts) {
  return absl::InvalidArgumentError(absl::StrCat(parts...));
}

// Anything that is not the user's mistake.
template <typename... Parts>
absl::Status Failure(const Parts&... parts) {
  return absl::InternalError(absl::StrCat(parts...));
}

// `status` with "PLACE: " before its message.
inline absl::Status At(std::string_view place, const absl::Status& status) {
  return status.ok() ? status : absl::Status(status.code(), absl::StrCat(place, ": ", status.message()));
}

}  // namespace dalle2
