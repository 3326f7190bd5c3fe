#include "dalle2/io/transport/waiting.h"

#include <atomic>

#include "absl/strings/cord.h"
#include "absl/time/clock.h"
#include "dalle2/base/status.h"

namespace dalle2 {
namespace {

constexpr std::string_view kDelay = "dalle2/retry_delay";

std::atomic<bool> interrupted = false;

absl::Status CheckInterrupt(const Request& request) {
  return request.interruptible && interrupted ? absl::CancelledError("a signal came while waiting for data.")
                                              : absl::OkStatus();
}

}  // namespace

void InterruptWaits() { interrupted = true; }

absl::Status KeepWaiting(const Request& request, double seconds) {
  constexpr double kUsualLatency = 2;
  if (seconds > kUsualLatency) RETURN_IF_ERROR(CheckInterrupt(request));
  if (seconds < request.timeout_s) return absl::OkStatus();
  return absl::UnavailableError(absl::StrCat("it sent nothing for ", request.timeout_s, " s"));
}

absl::Status Pause(const Request& request, double seconds) {
  for (const absl::Time end = absl::Now() + absl::Seconds(seconds); absl::Now() < end;) {
    RETURN_IF_ERROR(CheckInterrupt(request));
    absl::SleepFor(absl::Milliseconds(50));
  }
  return absl::OkStatus();
}

absl::Status RetryAfter(std::string_view message, double seconds) {
  absl::Status status = absl::UnavailableError(message);
  const std::string text = absl::StrCat(seconds);
  status.SetPayload(kDelay, absl::Cord(text));
  return status;
}

std::optional<double> RetryDelay(const absl::Status& status) {
  const std::optional<absl::Cord> text = status.GetPayload(kDelay);
  return text ? std::optional(std::stod(std::string(*text))) : std::nullopt;
}

}  // namespace dalle2
