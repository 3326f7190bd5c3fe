#include <iostream>

#include "dalle2/base/exit_status.h"
#include "dalle2/base/logging.h"
#include "dalle2/base/status.h"
#include "dalle2/cli/command.h"
#include "dalle2/cluster/doctor.h"
#include "dalle2/distributed/platform/local_ranks.h"
#include "gflags/gflags.h"

DEFINE_string(output_dir, ".", "The folder that a run would write to.");
DEFINE_int32(nproc, 1, "Ranks to start on this node.");
DEFINE_bool(require_gpus, false, "Fail if a rank has no GPU.");
DEFINE_bool(require_efa, false, "Fail unless NCCL uses AWS's EFA.");
DEFINE_int32(megabytes, 64, "MiB of the timed all-reduce.");
DEFINE_int32(timeout_s, 60, "Seconds to wait for the other ranks.");

namespace dalle2 {
namespace {

constexpr std::string_view kHelp =
    R"(Checks a node, or a whole allocation, for what training needs. It exits with 1 if a check fails.

Usage:    dalle2 doctor [flags]
Example:  srun --nodes=2 --ntasks-per-node=8 --gres=gpu:8 apptainer run --nv dalle2.sif doctor --require_gpus
)";

absl::StatusOr<int> RunDoctor(const std::vector<std::string>& rest, char** argv) {
  if (!rest.empty()) return BadInput("doctor takes only flags, not '", rest[0], "'. See --help.");
  if (FLAGS_megabytes < 1 || FLAGS_timeout_s < 1) return BadInput("--megabytes and --timeout_s must be at least 1.");
  if (FLAGS_nproc != 1 && !IsLocalRank()) return RunLocalRanks(FLAGS_nproc, argv, false);
  UnblockSignals();
  ASSIGN_OR_RETURN(const World world, WorldFromEnvironment(CurrentEnvironment()));
  SetLoggingRank(world.rank, world.size);
  const DoctorOptions options = {FLAGS_output_dir, FLAGS_require_gpus, FLAGS_require_efa,
                                 int64_t{FLAGS_megabytes} << 20, FLAGS_timeout_s};
  ASSIGN_OR_RETURN(const Diagnosis diagnosis, Diagnose(world, options));
  // Only rank 0 fails, so that no launcher kills it before it has printed the report.
  if (world.rank != 0) return kExitDone;
  std::cout << diagnosis.report;
  return diagnosis.healthy ? kExitDone : kExitFailure;
}

}  // namespace
}  // namespace dalle2

int main(int argc, char** argv) {
  const auto run = [argv](const std::vector<std::string>& rest) { return dalle2::RunDoctor(rest, argv); };
  dalle2::RunCommand({"doctor", dalle2::kHelp, __FILE__, run}, argc, argv);
}
