#include "dalle2/cli/stop_signals.h"

#include <atomic>
#include <csignal>

#include "dalle2/distributed/platform/local_ranks.h"

namespace dalle2 {
namespace {

std::atomic<bool> stop_requested = false;

void RequestStop(int signal) {
  stop_requested = true;
  if (signal == SIGINT && !IsLocalRank()) std::signal(SIGINT, SIG_DFL);  // A second Ctrl-C does not wait.
}

}  // namespace

void CatchStopSignals() {
  for (const int signal : {SIGTERM, SIGUSR1, SIGINT}) std::signal(signal, RequestStop);
  std::signal(SIGXFSZ, SIG_IGN);  // A limit on files' sizes then acts as a full disk does.
  UnblockSignals();
}

std::atomic<bool>& StopRequested() { return stop_requested; }

}  // namespace dalle2
