#include "dalle2/cli/stop_signals.h"

#include <atomic>
#include <csignal>

#include "dalle2/distributed/platform/local_ranks.h"
#include "dalle2/io/transport/waiting.h"

namespace dalle2 {
namespace {

std::atomic<bool> stop_requested = false;

void RequestStop(int signal) {
  stop_requested = true;
  InterruptWaits();
  if (signal == SIGINT && !IsLocalRank()) std::signal(SIGINT, SIG_DFL);  // A second Ctrl-C does not wait.
}

}  // namespace

void CatchStopSignals() {
  for (const int signal : {SIGTERM, SIGUSR1, SIGINT}) std::signal(signal, RequestStop);
  // The terminal has closed, unless nohup has asked to ignore that.
  if (std::signal(SIGHUP, RequestStop) == SIG_IGN) std::signal(SIGHUP, SIG_IGN);
  UnblockSignals();
}

std::atomic<bool>& StopRequested() { return stop_requested; }

}  // namespace dalle2
