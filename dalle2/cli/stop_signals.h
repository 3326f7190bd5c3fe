// SIGTERM, SIGUSR1 and Ctrl-C ask a job to save and stop.
#pragma once

#include <atomic>

namespace dalle2 {

// Call it before any thread starts.
void CatchStopSignals();

std::atomic<bool>& StopRequested();

}  // namespace dalle2
