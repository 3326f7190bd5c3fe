#include "dalle2/distributed/platform/local_ranks.h"

#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstring>
#include <filesystem>
#include <map>
#include <set>

#include "dalle2/base/exit_status.h"
#include "dalle2/base/logging.h"
#include "dalle2/base/status.h"
#include "dalle2/distributed/comm/sockets.h"
#include "dalle2/distributed/comm/world.h"

namespace dalle2 {
namespace {

// After one rank fails, the others have this long to print their own errors.
constexpr int kGraceSeconds = 5;

pid_t Start(const std::string& program, char** argv, int index, int inherited_socket) {
  setenv(kNprocIndexVariable, absl::StrCat(index).c_str(), 1);
  const pid_t parent = getpid();
  const pid_t child = fork();
  if (child != 0) return child;
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  if (inherited_socket >= 0) fcntl(inherited_socket, F_SETFD, 0);
  if (getppid() == parent) execv(program.c_str(), argv);
  _exit(kExitFailure);
}

std::string DescribeEnd(int index, int status) {
  return absl::StrCat("local rank ", index, " on ", HostName(), " ended",
                      WIFSIGNALED(status) ? absl::StrCat(": ", strsignal(WTERMSIG(status)))
                                          : absl::StrCat(" with status ", WEXITSTATUS(status)),
                      ".");
}

LocalEnding Supervise(std::map<pid_t, int> running, const sigset_t& signals) {
  LocalEnding ending;
  bool failed = false;
  bool interrupted = false;
  bool killed = false;
  std::set<pid_t> frozen;
  const auto send = [&](int signal) {
    killed = killed || signal == SIGKILL;
    for (const auto& [pid, index] : running) kill(pid, signal);
  };
  while (!running.empty()) {
    const int signal = sigwaitinfo(&signals, nullptr);
    if (signal == SIGTERM || signal == SIGUSR1 || signal == SIGHUP) {
      ending.signalled = true;
      send(signal);
    }
    LOG_IF(INFO, signal == SIGINT && interrupted) << "A second Ctrl-C ends the ranks without saving.";
    if (signal == SIGINT) send(std::exchange(interrupted, true) ? SIGKILL : SIGTERM);
    // An alarm may be left over from the ranks before these.
    if (signal == SIGALRM && failed) send(SIGKILL);
    int status = 0;
    for (pid_t pid = 0; (pid = waitpid(-1, &status, WNOHANG | WUNTRACED | WCONTINUED)) > 0;) {
      frozen.erase(pid);
      if (WIFSTOPPED(status)) frozen.insert(pid);
      if (WIFSTOPPED(status) || WIFCONTINUED(status)) continue;
      const auto rank = running.extract(pid);
      if (rank.empty()) continue;
      if (WIFSIGNALED(status) && !killed) {
        LOG(ERROR) << DescribeEnd(rank.mapped(), status)
                   << (WTERMSIG(status) == SIGKILL
                           ? " If the kernel did that for lack of memory, `train --dry_run "
                             "--device_gib=N` (with train.device=cpu for a CPU run) finds a layout that fits."
                           : "");
      }
      if (failed) continue;
      ending.status = WIFEXITED(status) ? WEXITSTATUS(status) : kExitFailure;
      failed = ending.status != kExitDone && ending.status != kExitRunAgain;
      if (!failed) continue;
      ending.first_failure = DescribeEnd(rank.mapped(), status);
      alarm(kGraceSeconds);
    }
    // Those have nothing to print.
    if (failed && frozen.size() == running.size()) send(SIGKILL);
  }
  ending.signalled = ending.signalled || interrupted;
  return ending;
}

}  // namespace

bool IsLocalRank() { return getenv(kNprocIndexVariable) != nullptr; }

void UnblockSignals() {
  sigset_t none;
  sigemptyset(&none);
  sigprocmask(SIG_SETMASK, &none, nullptr);
}

absl::StatusOr<int> RunLocalRanks(int count, char** argv, const std::atomic<bool>& stop_requested) {
  ASSIGN_OR_RETURN(const LocalEnding ending, RunLocalRanksOnce(count, argv, stop_requested));
  return ending.status;
}

absl::StatusOr<LocalEnding> RunLocalRanksOnce(int count, char** argv, const std::atomic<bool>& stop_requested) {
  if (count < 1 || count > 1024) return BadInput("--nproc is ", count, ". It must be from 1 to 1024.");
  ASSIGN_OR_RETURN(const World outer, WorldFromEnvironment(CurrentEnvironment()));
  Listener store = {-1, 0};
  if (outer.size == 1) {
    ASSIGN_OR_RETURN(store, Listen("127.0.0.1", 0));
    setenv(kStorePortVariable, absl::StrCat(store.port).c_str(), 1);
    setenv(kStoreSocketVariable, absl::StrCat(store.socket).c_str(), 1);
  }
  setenv(kNprocVariable, absl::StrCat(count).c_str(), 1);

  sigset_t signals;
  sigemptyset(&signals);
  for (const int signal : {SIGTERM, SIGUSR1, SIGHUP, SIGINT, SIGCHLD, SIGALRM}) sigaddset(&signals, signal);
  std::signal(SIGCHLD, SIG_DFL);  // If it was ignored, no child could be waited for.
  sigprocmask(SIG_BLOCK, &signals, nullptr);
  if (stop_requested) raise(SIGTERM);

  const std::string program = std::filesystem::read_symlink("/proc/self/exe");
  std::map<pid_t, int> running;
  for (int index = 0; index < count; ++index) {
    const pid_t pid = Start(program, argv, index, index == 0 ? store.socket : -1);
    if (pid < 0) return Failure("cannot start local rank ", index, ": ", std::strerror(errno), ".");
    running[pid] = index;
  }
  unsetenv(kNprocIndexVariable);  // This process is no rank.
  if (store.socket >= 0) close(store.socket);
  return Supervise(std::move(running), signals);
}

}  // namespace dalle2
