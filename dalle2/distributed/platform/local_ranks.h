// --nproc: this process starts copies of itself as ranks, and looks after them.
#pragma once

#include <atomic>
#include <string>

#include "absl/status/statusor.h"

namespace dalle2 {

// Whether this process is one of those copies.
bool IsLocalRank();

// Lets through the signals that a local rank starts with blocked. Call it once their handlers are in place.
void UnblockSignals();

// Returns the job's exit status. SIGTERM, SIGUSR1 and SIGINT are passed on. If a rank fails, the others are killed; if
// this process is killed, all are. The ranks start with those signals blocked, so none is lost before its handler.
// `stop_requested` says whether one came before this call.
absl::StatusOr<int> RunLocalRanks(int count, char** argv, const std::atomic<bool>& stop_requested);

struct LocalEnding {
  int status = 0;
  bool signalled = false;     // This process was asked to stop.
  std::string first_failure;  // "local rank 2 on n1 ended: Killed."
};

// RunLocalRanks, for a caller that may start the ranks again. A signal between two calls goes to the new ranks.
absl::StatusOr<LocalEnding> RunLocalRanksOnce(int count, char** argv, const std::atomic<bool>& stop_requested);

}  // namespace dalle2
