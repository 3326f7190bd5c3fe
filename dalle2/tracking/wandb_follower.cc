#include "dalle2/tracking/wandb_follower.h"

#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <thread>

#include "dalle2/assets/assets.h"
#include "dalle2/base/logging.h"
#include "dalle2/text/encoding.h"

namespace dalle2 {

WandbFollower::WandbFollower(const Path& run_folder, const TrackerConfig::Wandb& config)
    : script_(std::filesystem::absolute(run_folder) / "follow_wandb.py"), log_(run_folder / "wandb.log") {
  absl::Status status = WriteFileAtomically(script_, WandbScript());
  if (status.ok() && config.live()) status = Start(config.python());
  if (!status.ok()) Warn(status.message());
}

absl::Status WandbFollower::Start(const std::string& python) {
  std::array<int, 2> ends{};
  if (pipe2(ends.data(), O_CLOEXEC) != 0) return FileError("start", python, errno);
  input_ = ends[1];
  posix_spawn_file_actions_t actions;
  posix_spawnattr_t attributes;
  posix_spawn_file_actions_init(&actions);
  posix_spawnattr_init(&attributes);
  posix_spawn_file_actions_adddup2(&actions, ends[0], STDIN_FILENO);
  posix_spawn_file_actions_addopen(&actions, STDOUT_FILENO, log_.c_str(), O_WRONLY | O_CREAT | O_APPEND, 0666);
  posix_spawn_file_actions_adddup2(&actions, STDOUT_FILENO, STDERR_FILENO);
  // Ctrl-C reaches only the trainer, which then ends it in order.
  posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETPGROUP);
  std::array<const char*, 4> words = {python.c_str(), script_.c_str(), "--until_input_ends", nullptr};
  const int error =
      posix_spawnp(&child_, python.c_str(), &actions, &attributes, const_cast<char**>(words.data()), environ);
  posix_spawn_file_actions_destroy(&actions);
  posix_spawnattr_destroy(&attributes);
  close(ends[0]);
  if (error == 0) return absl::OkStatus();
  child_ = 0;
  return FileError("start tracker.wandb.python,", python, error);
}

void WandbFollower::Warn(std::string_view what) const {
  LOG(WARNING) << "W&B is not following the run: " << what << " Training does not need it. `python3 "
               << script_.string() << "` catches up from any node.";
}

bool WandbFollower::Poll() {
  int status = 0;
  if (child_ == 0 || waitpid(child_, &status, WNOHANG) == 0) return child_ != 0;
  child_ = 0;
  if (status == 0) return false;
  const std::string output = ReadFile(log_).value_or("");
  const std::vector<std::string_view> lines = SplitLines(output);
  Warn(absl::StrCat(log_.string(), " ends with \"", lines.empty() ? "" : CutText(lines.back(), 300), "\"."));
  return false;
}

void WandbFollower::Finish(int seconds) {
  if (input_ < 0) return;
  close(std::exchange(input_, -1));
  for (int i = 0; i < 20 * seconds && Poll(); ++i) std::this_thread::sleep_for(std::chrono::milliseconds(50));
  if (Poll())
    LOG(INFO) << "W&B is still catching up. If that is cut short, `python3 " << script_.string() << "` sends the rest.";
}

}  // namespace dalle2
