// GoogleTest helpers for absl::Status.
#pragma once

#include <string>

#include "absl/strings/match.h"
#include "dalle2/base/status.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"

namespace dalle2 {

inline absl::Status StatusOf(const absl::Status& status) { return status; }

template <typename T>
absl::Status StatusOf(const absl::StatusOr<T>& result) {
  return result.status();
}

// Matches a Status or a StatusOr that would end a command with status 2, and whose message holds `text`.
MATCHER_P(IsBadInput, text, "") {  // NOLINT(readability-identifier-naming)
  const absl::Status status = StatusOf(arg);
  *result_listener << status;
  return (absl::IsInvalidArgument(status) || absl::IsDataLoss(status)) && absl::StrContains(status.message(), text);
}

}  // namespace dalle2

#define EXPECT_OK(expression) EXPECT_EQ(::dalle2::StatusOf(expression), ::absl::OkStatus())
#define ASSERT_OK(expression) ASSERT_EQ(::dalle2::StatusOf(expression), ::absl::OkStatus())

// NOLINTBEGIN(bugprone-macro-parentheses): `target` may be a declaration.
#define ASSERT_OK_AND_ASSIGN(target, expression)      \
  auto DALLE2_JOIN(result_, __LINE__) = (expression); \
  ASSERT_OK(DALLE2_JOIN(result_, __LINE__));          \
  target = *std::move(DALLE2_JOIN(result_, __LINE__))
// NOLINTEND(bugprone-macro-parentheses)
