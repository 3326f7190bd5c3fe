#include <array>
#include <iostream>
#include <set>

#include "absl/strings/ascii.h"
#include "absl/strings/str_split.h"
#include "dalle2/base/exit_status.h"
#include "dalle2/base/status.h"
#include "dalle2/cli/command.h"
#include "dalle2/faults/restarts.h"
#include "gflags/gflags.h"

DEFINE_string(output_dir, "", "The folder of the run or the recipe.");
DEFINE_string(repaired, "", "Use the wrong devices of this node again. A GPU's UUID, or all, works too.");
DEFINE_bool(wrong_nodes, false, "For job scripts: print only the nodes that have a wrong device.");
DEFINE_string(settle, "",
              "For job scripts: record that this start failed. Print the restart's number, or exit with 1.");
DEFINE_int32(max_restarts, 0, "--settle: give up after this many restarts in a row that got no further.");
DEFINE_string(stage, "", "--settle: the job's --stage.");
DEFINE_string(message, "", "--settle: what happened, if no rank has recorded that.");
DEFINE_string(lost_nodes, "", "--settle: the nodes that are gone or failed `doctor`, with commas between them.");
DEFINE_string(action, "Restarted.", "--settle: what the script does next.");

namespace dalle2 {
namespace {

constexpr std::string_view kHelp =
    R"(Lists a run's faults, its restarts and the devices that it leaves out. It can take a repaired device back.

Usage:    dalle2 restarts --output_dir=DIR [--repaired=NODE]
Example:  dalle2 restarts --output_dir=runs/a --repaired=gpu017
)";

void PrintFaults() {
  const std::vector<FiledFault> all = ReadFaultsOfJob(FLAGS_output_dir);
  if (all.empty()) std::cout << "No fault is recorded.\n";
  for (const auto& [folder, fault] : all) {
    const std::string stage = folder == FLAGS_output_dir ? "" : " of " + folder.filename().string();
    std::cout << absl::FormatTime("%Y-%m-%d %H:%M:%S UTC", fault.time, absl::UTCTimeZone()) << ", step " << fault.step
              << stage << ", " << FaultKindName(fault.kind) << ": " << fault.message << "\n";
    if (!fault.action.empty()) std::cout << "  " << fault.action << "\n";
  }
  for (const RankPlace& device : WrongDevices(FLAGS_output_dir)) std::cout << "Left out: " << device.Describe() << "\n";
}

void PrintWrongNodes() {
  std::set<std::string> nodes;
  for (const RankPlace& device : WrongDevices(FLAGS_output_dir)) nodes.insert(device.node);
  for (const std::string& node : nodes) std::cout << node << "\n";
}

absl::Status TakeBack() {
  ASSIGN_OR_RETURN(const std::vector<RankPlace> devices, TakeDevicesBack(FLAGS_output_dir, FLAGS_repaired));
  for (const RankPlace& device : devices) std::cout << "The next start may use " << device.Describe() << " again.\n";
  return absl::OkStatus();
}

absl::Status Settle() {
  if (!std::ranges::all_of(FLAGS_settle, [](char c) { return absl::ascii_isalnum(c) || c == '-'; }))
    return BadInput("--settle takes the name of a start, which has only letters, digits and dashes.");
  if (FLAGS_max_restarts < 1) return BadInput("--settle needs a --max_restarts of at least 1.");
  const FailedStart failed = {.start = FLAGS_settle,
                              .stage = FLAGS_stage,
                              .message = FLAGS_message,
                              .lost_nodes = absl::StrSplit(FLAGS_lost_nodes, ',', absl::SkipEmpty()),
                              .max_restarts = FLAGS_max_restarts,
                              .action = FLAGS_action};
  ASSIGN_OR_RETURN(const int restart, SettleFault(FLAGS_output_dir, failed));
  std::cout << restart << "\n";
  return absl::OkStatus();
}

absl::StatusOr<int> RunRestarts(const std::vector<std::string>& rest) {
  if (!rest.empty()) return BadInput("restarts takes only flags, not '", rest[0], "'. See --help.");
  if (!IsFolder(FLAGS_output_dir)) return BadInput("--output_dir must name the folder of a run.");
  const std::vector<bool> jobs = {FlagIsSet("repaired"), FLAGS_wrong_nodes, FlagIsSet("settle")};
  if (std::ranges::count(jobs, true) > 1) return BadInput("give only one of --repaired, --wrong_nodes and --settle.");
  for (const char* flag : {"max_restarts", "stage", "message", "lost_nodes", "action"}) {
    if (FlagIsSet(flag) && !FlagIsSet("settle")) return BadInput("--", flag, " goes with --settle.");
  }
  if (FlagIsSet("repaired")) {
    RETURN_IF_ERROR(TakeBack());
  } else if (FlagIsSet("settle")) {
    RETURN_IF_ERROR(Settle());
  } else if (FLAGS_wrong_nodes) {
    PrintWrongNodes();
  } else {
    const auto has = [](const char* name) { return Exists(Path(FLAGS_output_dir) / name); };
    if (std::ranges::none_of(std::array{"events.jsonl", "recipe.textproto", "job.sbatch", "faults"}, has))
      return BadInput("--output_dir: ", FLAGS_output_dir, " holds no run. Give the folder that `train` was given.");
    PrintFaults();
  }
  return kExitDone;
}

}  // namespace
}  // namespace dalle2

int main(int argc, char** argv) {
  dalle2::RunCommand({"restarts", dalle2::kHelp, __FILE__, dalle2::RunRestarts}, argc, argv);
}
