

#include "dalle2/base/exceptions.h"
#include "dalle2/base/exit_status.h"
#include "dalle2/base/status.h"
#include "dalle2/cli/command.h"
#include "dalle2/cli/stop_signals.h"
#include "dalle2/cluster/local_restarts.h"
#include "dalle2/distributed/job.h"
#include "dalle2/distributed/platform/local_ranks.h"
#include "dalle2/faults/fault_record.h"
#include "dalle2/faults/fence.h"
#include "dalle2/recipes/dry_run.h"
#include "dalle2/recipes/load_config.h"
#include "dalle2/recipes/recipe_of_run.h"
#include "dalle2/recipes/recipe_run.h"
#include "dalle2/training/rank_selection.h"
#include "dalle2/training/trainer.h"
#include "gflags/gflags.h"

DEFINE_string(config, "", "Protobuf text, or a DALLE2-pytorch JSON config. Default: the run's own, or else the demo.");
DEFINE_string(config_file, "", "The same as --config.");
DEFINE_string(config_path, "", "The same as --config.");
DEFINE_string(output_dir, "", "Where checkpoints, metrics and grids go. Default: runs/NAME, after the config.");
DEFINE_string(stage, "", "Train only this stage of a recipe or a cascade.");
DEFINE_int32(nproc, 1, "Ranks to start on this node.");
DEFINE_int32(max_restarts, 0,
             "Restart this node's ranks after a fault, until this many restarts in a row get no further.");
DEFINE_int64(max_steps, 0, "Save and stop at this step, without changing the schedule.");
DEFINE_bool(amend, false, "Resume with another optimizer, EMA, batch size or data, and record the change.");
DEFINE_string(from, "", "Branch from this checkpoint into --output_dir. It may change what --amend may.");
DEFINE_string(replay, "", "Train this run again into --output_dir, with its amendments at the same steps.");
DEFINE_bool(flops_profiler, false, "Save and stop after 200 steps, and print where their time and memory went.");
DEFINE_string(trace, "", "--flops_profiler: also write a Chrome trace to this file.");
DEFINE_bool(dry_run, false, "Check the config, and predict each rank's memory and traffic. It reads no data.");
DEFINE_bool(list_parameters, false, "Print the parameters' names, for train.freeze and optimizer.groups, and exit.");
DEFINE_int32(ranks, 0, "--dry_run: predict for this many ranks.");
DEFINE_double(device_gib, 0, "--dry_run: also suggest the least sharding and offload that fits in this many GiB.");

namespace dalle2 {
namespace {

constexpr std::string_view kHelp = R"(Trains a model. The same command again resumes.

Usage:    dalle2 train [--config=FILE] [--output_dir=DIR] [flags] [key=value ...]
Example:  dalle2 train --config=decoder.json --output_dir=runs/a --nproc=8 optimizer.lr=2e-4
          dalle2 train --output_dir=runs/a --amend optimizer.lr=1e-4
          dalle2 train --from=runs/a/checkpoints/step_5000 --output_dir=runs/b optimizer.lr=5e-5

A recipe is a config that trains several models in turn, such as a prior and then a decoder. Each is a stage.
key=value overrides any field of dalle2/config/config.proto, and STAGE:key=value that of one stage of a recipe.
SIGTERM, SIGUSR1, SIGHUP and Ctrl-C save and exit with 75.
)";

absl::StatusOr<Path> ConfigFile() {
  std::string file;
  for (const std::string& given : {FLAGS_config, FLAGS_config_file, FLAGS_config_path}) {
    if (!given.empty() && !file.empty())
      return BadInput("--config, --config_file and --config_path are one flag. Give one.");
    if (!given.empty()) file = given;
  }
  return file;
}

absl::StatusOr<int> TrainAsRank(const Recipe& recipe, const std::vector<Recipe::Stage>& stages,
                                const RunOptions& options, Meeting meeting) {
  ASSIGN_OR_RETURN(const Job job, JoinJob(std::move(meeting), stages[0].config()));
  ASSIGN_OR_RETURN(const Ending ending, TrainStages(recipe, stages, job, options));
  // The other ranks wait, or `srun --wait` would kill rank 0 soon after they have left.
  if (ending == Ending::kDone && FLAGS_stage.empty())
    RETURN_IF_ERROR(LongWorkOnRankZero(*job.group, [&] { return SampleRecipePrompts(recipe, job, options.folder); }));
  job.group->Close();
  return ending == Ending::kInterrupted ? kExitRunAgain : kExitDone;
}

bool MayBeRestarted() { return getenv(kStartVariable) != nullptr || getenv("TORCHELASTIC_RUN_ID") != nullptr; }

// Runs `train` behind the fence, and records the error that ends it, unless that is the user's mistake or a signal.
absl::StatusOr<int> RunSupervised(const Path& folder, int rank, const std::function<absl::StatusOr<int>()>& train) {
  SetFaultFolder(folder);
  EnableFence();
  try {
    absl::StatusOr<int> result = train();
    if ((absl::IsInternal(result.status()) || absl::IsResourceExhausted(result.status())) &&
        !IsReportedElsewhere(result.status()))
      RecordFault(FaultKind::kCrash, result.status().message(), {});
    return result;
  } catch (const std::exception& error) {
    absl::Status status = FromException(error);
    RecordFault(FaultKind::kCrash, status.message(), {rank});
    return status;
  }
}

absl::StatusOr<int> RunTrain(const std::vector<std::string>& overrides, char** argv) {
  if (FLAGS_nproc < 1) return BadInput("--nproc must be at least 1.");
  if (FLAGS_max_restarts < 0) return BadInput("--max_restarts must be at least 0.");
  if (FlagIsSet("max_steps") && FLAGS_max_steps < 1) return BadInput("--max_steps must be at least 1.");
  if ((FlagIsSet("ranks") || FlagIsSet("device_gib")) && (!FLAGS_dry_run || FLAGS_ranks < 0 || FLAGS_device_gib < 0))
    return BadInput("--ranks and --device_gib go with --dry_run, and must be above 0.");
  if ((FlagIsSet("from") && FLAGS_from.empty()) || (FlagIsSet("replay") && FLAGS_replay.empty()))
    return BadInput("--from and --replay need a path.");
  if (!FLAGS_trace.empty() && !FLAGS_flops_profiler) return BadInput("--trace needs --flops_profiler.");
  if (FLAGS_flops_profiler && FLAGS_dry_run)
    return BadInput("--flops_profiler runs real training steps, so it cannot be used with --dry_run.");
  if (!FLAGS_trace.empty() && !IsFolder(std::filesystem::absolute(FLAGS_trace).parent_path()))
    return BadInput("--trace is in a folder that does not exist. Make it first.");
  ASSIGN_OR_RETURN(const World world, WorldFromEnvironment(CurrentEnvironment()));
  if (FLAGS_max_restarts > 0 && world.size > 1 && !IsLocalRank()) {
    return BadInput("--max_restarts restarts the ranks of one node, and cannot restart those of ", world.launcher,
                    ". Use `dalle2 launch`, or torchrun's own --max-restarts.");
  }
  ASSIGN_OR_RETURN(const Path file, ConfigFile());
  if (IsSameFile(FLAGS_trace, file)) return BadInput("--trace would write over the config. Give another name.");
  RunOptions options = {.folder = FLAGS_output_dir,
                        .max_steps = FLAGS_max_steps,
                        .amend = FLAGS_amend,
                        .from = FLAGS_from,
                        .replay = FLAGS_replay,
                        .has_own_config = file.empty(),
                        .build = BuildIdentity(),
                        .profile = FLAGS_flops_profiler,
                        .trace = FLAGS_trace,
                        .stop_requested = [] { return StopRequested().load(); }};
  std::vector<std::string> notes;
  ASSIGN_OR_RETURN(const Recipe recipe, LoadRecipeOfRun(file, options, overrides, notes));
  if (options.folder.empty()) options.folder = DefaultRunFolder(file);
  ASSIGN_OR_RETURN(const std::vector<Recipe::Stage> stages, StagesToRun(recipe, FLAGS_stage));
  RETURN_IF_ERROR(CheckStages(recipe, stages));
  if (FLAGS_list_parameters) {
    if (FLAGS_flops_profiler)
      return BadInput("--list_parameters trains nothing, so it cannot be used with --flops_profiler.");
    for (const Recipe::Stage& stage : stages) RETURN_IF_ERROR(PrintParameters(stage));
    if (!FLAGS_dry_run) return kExitDone;
  }
  if (!FLAGS_dry_run && !IsLocalRank()) {
    const LocalRestarts restarts = {FLAGS_nproc, FLAGS_max_restarts, options.folder, FLAGS_stage};
    if (FLAGS_max_restarts > 0) return RunLocalRanksWithRestarts(restarts, argv, StopRequested());
    if (FLAGS_nproc > 1) return RunLocalRanks(FLAGS_nproc, argv, StopRequested());
  }
  if (world.rank == 0) {
    for (const std::string& note : notes) LOG(WARNING) << note;
  }
  if (FLAGS_dry_run) {
    for (const Recipe::Stage& stage : stages)
      RETURN_IF_ERROR(
          DryRun(recipe, stage, options, FLAGS_ranks > 0 ? FLAGS_ranks : world.size * FLAGS_nproc, FLAGS_device_gib));
    return kExitDone;
  }

  ASSIGN_OR_RETURN(Meeting meeting, MeetRanks(world, stages[0].config()));
  ASSIGN_OR_RETURN(const Standby standby, LeaveOutWrongRanks(stages, options, meeting));
  if (standby.is_left_out()) return standby.WaitForJob();
  const int rank = meeting.world.rank;
  const auto train = [&] { return TrainAsRank(recipe, stages, options, std::move(meeting)); };
  ASSIGN_OR_RETURN(const int status, MayBeRestarted() ? RunSupervised(options.folder, rank, train) : train());
  standby.Release(status);
  return status;
}

}  // namespace
}  // namespace dalle2

int main(int argc, char** argv) {
  dalle2::CatchStopSignals();
  const auto run = [argv](const std::vector<std::string>& overrides) { return dalle2::RunTrain(overrides, argv); };
  dalle2::RunCommand({"train", dalle2::kHelp, __FILE__, run}, argc, argv);
}
