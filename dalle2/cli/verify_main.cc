#include <iostream>

#include "dalle2/base/exit_status.h"
#include "dalle2/base/status.h"
#include "dalle2/cli/command.h"
#include "dalle2/families/make_task.h"
#include "dalle2/training/replay.h"
#include "gflags/gflags.h"

DEFINE_string(checkpoint, "", "Where the replay starts: RUN/checkpoints/step_N. step_0 stands for the run's start.");
DEFINE_int64(steps, 0, "Steps to replay. Default: all that the run has recorded since.");

namespace dalle2 {
namespace {

constexpr std::string_view kHelp =
    R"(Replays steps of a run that has train.bitwise in one process, and compares them with the run's record.

Usage:    dalle2 verify --checkpoint=RUN/checkpoints/step_N [--steps=K] [key=value ...]
Example:  dalle2 verify --checkpoint=runs/a/checkpoints/step_5000 --steps=1000

It compares the logged losses, the digests of the weights, and the tensors of each checkpoint on the way. It exits with
0 if all agree, and with 1 at the first step that does not. It writes nothing into the run, which may be training.
key=value overrides a key that a resume may change, such as data.url.
)";

absl::StatusOr<int> RunVerify(const std::vector<std::string>& overrides) {
  if (FLAGS_checkpoint.empty()) return BadInput("verify needs --checkpoint. See --help.");
  if (FlagIsSet("steps") && FLAGS_steps < 1) return BadInput("--steps must be at least 1.");
  ASSIGN_OR_RETURN(const Stretch stretch, Stretch::Find(FLAGS_checkpoint, FLAGS_steps, overrides));
  ASSIGN_OR_RETURN(const Job job, JoinJob(World(), stretch.configs.begin()->second));
  LOG(INFO) << "Replaying steps " << stretch.begin + 1 << " to " << stretch.end << " of " << stretch.run.string()
            << ".";
  const auto make_task = [&](const Config& config) { return MakeTask(config, job.device); };
  ASSIGN_OR_RETURN(const ReplayResult result, Replay(stretch, job, BuildIdentity(), make_task));
  std::cout << result.text << "\n";
  if (!result.agrees && !overrides.empty())
    std::cout
        << "An override may be the cause. Keys such as train.micro_batch_size and train.threads change the bits.\n";
  return result.agrees ? kExitDone : kExitFailure;
}

}  // namespace
}  // namespace dalle2

int main(int argc, char** argv) {
  dalle2::RunCommand({"verify", dalle2::kHelp, __FILE__, dalle2::RunVerify}, argc, argv);
}
