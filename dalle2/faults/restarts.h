// What a supervisor learns from the fault record and adds to it. The supervisors are the script that `launch` writes,
// and `train --max_restarts`. `output_dir` is the job's --output_dir, which may hold a recipe.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "dalle2/faults/fault_record.h"

namespace dalle2 {

struct FiledFault {
  Path folder;  // Of the run or the stage.
  Fault fault;
};

// Those of all stages, oldest first.
std::vector<FiledFault> ReadFaultsOfJob(const Path& output_dir);

// The folder that holds the fault of this start, if it has one.
std::optional<Path> FindFaultFolder(const Path& output_dir, std::string_view start);

// A start that has failed, as its supervisor saw it.
struct FailedStart {
  std::string start;
  std::string stage;    // The job's --stage, or "".
  std::string message;  // It is used if no rank has recorded the fault.
  std::vector<std::string> lost_nodes;
  int max_restarts = 0;
  std::string action = "Restarted.";  // It is used unless the job gives up.
};

// Records the fault if the ranks could not, and what is done about it. A second call for one start adds to the first.
// Returns the number of the coming restart, among those in a row that have got no further than the step that failed.
// It is an error if that is above max_restarts. The count then starts anew, for the person who starts the job again.
absl::StatusOr<int> SettleFault(const Path& output_dir, const FailedStart& failed);

// The devices that have computed wrong results, and have not been taken back.
std::vector<RankPlace> WrongDevices(const Path& output_dir);

// The ranks among `places` that run on one of the `wrong` devices, in order. A GPU is known by its UUID, and a CPU by
// its node and local rank.
std::vector<int> RanksOnDevices(const std::vector<RankPlace>& places, const std::vector<RankPlace>& wrong);

// Takes back the wrong devices of a node, the one with this UUID, or "all". Returns those that it took back.
absl::StatusOr<std::vector<RankPlace>> TakeDevicesBack(const Path& output_dir, std::string_view name);

}  // namespace dalle2
