#include "dalle2/testing/process.h"

#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>

#include <csignal>
#include <thread>

#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "dalle2/base/logging.h"
#include "dalle2/testing/files.h"

namespace dalle2 {
namespace {

std::vector<char*> Pointers(const Arguments& strings) {
  std::vector<char*> pointers;
  for (const std::string& text : strings) pointers.push_back(const_cast<char*>(text.c_str()));
  pointers.push_back(nullptr);
  return pointers;
}

}  // namespace

Process::Process(const Arguments& arguments, const Environment& variables) : log_(NewFolder() / "output") {
  Environment all = variables;
  all.merge(CurrentEnvironment());
  Arguments entries;
  for (const auto& [name, value] : all) entries.push_back(absl::StrCat(name, "=", value));
  Put(log_, "");
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_addopen(&actions, STDOUT_FILENO, log_.c_str(), O_WRONLY | O_APPEND, 0);
  posix_spawn_file_actions_adddup2(&actions, STDOUT_FILENO, STDERR_FILENO);
  CHECK_EQ(posix_spawnp(&pid_, arguments[0].c_str(), &actions, nullptr, Pointers(arguments).data(),
                        Pointers(entries).data()),
           0)
      << arguments[0];
  posix_spawn_file_actions_destroy(&actions);
}

Process::~Process() {
  if (pid_ == 0) return;
  kill(pid_, SIGKILL);
  waitpid(pid_, nullptr, 0);
}

std::vector<pid_t> Process::Children() const {
  std::vector<pid_t> children;
  const std::vector<std::string> names = ListFolder("/proc").value();
  for (const std::string& name : names) {
    pid_t pid = 0;
    if (!absl::SimpleAtoi(name, &pid)) continue;
    if (absl::StrContains(ReadFile("/proc/" + name + "/status").value_or(""), absl::StrCat("\nPPid:\t", pid_, "\n")))
      children.push_back(pid);
  }
  std::ranges::sort(children);
  return children;
}

std::string Process::Output() const { return Contents(log_); }

bool Process::HasEnded() const {
  siginfo_t info = {};
  return pid_ == 0 || (waitid(P_PID, pid_, &info, WEXITED | WNOHANG | WNOWAIT) == 0 && info.si_pid != 0);
}

Finished Process::Wait() {
  int status = 0;
  if (!Eventually([&] { return waitpid(pid_, &status, WNOHANG) != 0; })) return {kHangs, "It hangs. " + Output()};
  pid_ = 0;
  return {ShellStatus(status), Output()};
}

int ShellStatus(int wait_status) {
  return WIFEXITED(wait_status) ? WEXITSTATUS(wait_status) : 128 + WTERMSIG(wait_status);
}

std::string CommandPath(const std::string& name) { return std::filesystem::absolute("dalle2/" + name); }

bool Eventually(const std::function<bool()>& condition) {
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::minutes(2);
  while (!condition()) {
    if (std::chrono::steady_clock::now() > deadline) return false;
    std::this_thread::sleep_for(std::chrono::milliseconds(2));
  }
  return true;
}

}  // namespace dalle2
