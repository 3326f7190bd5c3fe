// The side process that sends a run to Weights & Biases. It only reads the run's files, so nothing waits for it.
#pragma once

#include <sys/types.h>

#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "dalle2/config/watching.pb.h"
#include "dalle2/io/file.h"

namespace dalle2 {

class WandbFollower {
 public:
  // Writes DIR/follow_wandb.py, and starts it if the config says so. A fault is a warning.
  WandbFollower(const Path& run_folder, const TrackerConfig::Wandb& config);
  WandbFollower(const WandbFollower&) = delete;
  WandbFollower& operator=(const WandbFollower&) = delete;
  ~WandbFollower() { Finish(0); }

  // Warns if it has failed. Returns whether it is running.
  bool Poll();
  // Tells it that the run has ended, and waits this long for it. After that it goes on by itself.
  void Finish(int seconds);

 private:
  absl::Status Start(const std::string& python);
  void Warn(std::string_view what) const;

  Path script_;
  Path log_;
  pid_t child_ = 0;
  int input_ = -1;  // It ends when this is closed.
};

}  // namespace dalle2
