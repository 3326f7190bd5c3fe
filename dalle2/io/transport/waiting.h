// How a read waits for a server or a command, and when it stops waiting.
#pragma once

#include <optional>

#include "absl/status/status.h"
#include "dalle2/io/transport/transport.h"

namespace dalle2 {

// From now on, an interruptible request that has to wait gives absl::CancelledError. A signal handler may call it.
void InterruptWaits();

// Whether to go on waiting after `seconds` without a byte. A timeout gives absl::UnavailableError.
absl::Status KeepWaiting(const Request& request, double seconds);

// Sleeps, unless the request is interrupted.
absl::Status Pause(const Request& request, double seconds);

// An absl::UnavailableError with the time that the server has asked us to wait, and the way to read that time back.
absl::Status RetryAfter(std::string_view message, double seconds);
std::optional<double> RetryDelay(const absl::Status& status);

}  // namespace dalle2
