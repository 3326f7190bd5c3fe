#include "dalle2/distributed/comm/world.h"

#include <array>

#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "dalle2/base/hash.h"
#include "dalle2/base/status.h"

namespace dalle2 {
namespace {

struct Launcher {
  const char* name;
  const char* rank;
  const char* size;
  const char* local_rank;
  const char* local_size;
};

// Innermost first: srun may start mpirun's daemons, and either may start torchrun.
constexpr std::array kLaunchers = {
    Launcher{"torchrun", "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"},
    Launcher{"Open MPI", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK",
             "OMPI_COMM_WORLD_LOCAL_SIZE"},
    Launcher{"MPICH", "PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"},
    Launcher{"srun", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID", "SLURM_STEP_TASKS_PER_NODE"},
};

absl::StatusOr<int> Integer(const Environment& environment, std::string_view name, int least, int most) {
  int value = 0;
  const std::string text = Lookup(environment, name);
  if (absl::SimpleAtoi(text, &value) && value >= least && value <= most) return value;
  return BadInput("the environment variable ", name, " is '", text, "'. It must be a number from ", least, " to ", most,
                  ".");
}

// The batch script's shell and salloc's have SLURM_PROCID too. Their steps have no number, or one just below 2^32.
bool IsSlurmTask(const Environment& environment) {
  int step = 0;
  return absl::SimpleAtoi(Lookup(environment, "SLURM_STEP_ID"), &step) && step >= 0;
}

bool StartedBy(const Launcher& launcher, const Environment& environment) {
  if (!environment.contains(launcher.rank) || !environment.contains(launcher.size)) return false;
  const std::string_view name = launcher.name;
  if (name == "srun") return IsSlurmTask(environment);
  // srun --mpi=pmi2 sets PMI_RANK as well, and no local rank.
  return name != "MPICH" || environment.contains(launcher.local_rank) || !IsSlurmTask(environment);
}

// This node's entry in a list such as "4(x2),3".
absl::StatusOr<int> SlurmTasksHere(const Environment& environment) {
  ASSIGN_OR_RETURN(int node, Integer(environment, "SLURM_NODEID", 0, 1 << 20));
  const std::string list = Lookup(environment, "SLURM_STEP_TASKS_PER_NODE");
  for (const std::string_view run : absl::StrSplit(list, ',')) {
    const std::pair<std::string_view, std::string_view> parts = absl::StrSplit(absl::StripSuffix(run, ")"), "(x");
    int tasks = 0;
    int nodes = 1;
    if (!absl::SimpleAtoi(parts.first, &tasks) || !(parts.second.empty() || absl::SimpleAtoi(parts.second, &nodes)))
      break;
    node -= nodes;
    if (node < 0) return tasks;
  }
  return BadInput("SLURM_STEP_TASKS_PER_NODE is '", list, "', which has no entry for this node.");
}

absl::Status ReadRanks(const Launcher& launcher, const Environment& environment, World& world) {
  world.launcher = launcher.name;
  ASSIGN_OR_RETURN(world.size, Integer(environment, launcher.size, 1, 1 << 20));
  ASSIGN_OR_RETURN(world.rank, Integer(environment, launcher.rank, 0, world.size - 1));
  // A script that sets only RANK and WORLD_SIZE starts one process a node.
  if (environment.contains(launcher.local_rank)) {
    ASSIGN_OR_RETURN(world.local_rank, Integer(environment, launcher.local_rank, 0, world.size - 1));
  }
  world.local_size = world.local_rank + 1;
  if (environment.contains(launcher.local_size)) {
    ASSIGN_OR_RETURN(world.local_size, world.launcher == "srun" ? SlurmTasksHere(environment)
                                                                : Integer(environment, launcher.local_size, 1, world.size));
  }
  return absl::OkStatus();
}

absl::Status FindMaster(const Environment& environment, World& world) {
  const std::string nodes =
      Lookup(environment, world.launcher == "srun" ? "SLURM_STEP_NODELIST" : "SLURM_JOB_NODELIST");
  if (const std::string host = Lookup(environment, "MASTER_ADDR"); !host.empty()) {
    world.master_host = host;
  } else if (world.local_size < world.size) {
    if (nodes.empty()) {
      return BadInput(world.launcher,
                      " started ranks on several nodes, and MASTER_ADDR is not set. Set it to the name of ",
                      "rank 0's node, for all ranks (mpirun -x MASTER_ADDR=NODE, or -genv MASTER_ADDR NODE).");
    }
    ASSIGN_OR_RETURN(const std::vector<std::string> names, ExpandNodeList(nodes));
    world.master_host = names[0] + Lookup(environment, "DALLE2_MASTER_SUFFIX");
  }
  if (environment.contains("MASTER_PORT")) {
    ASSIGN_OR_RETURN(world.master_port, Integer(environment, "MASTER_PORT", 1, 65535));
  } else {
    // Jobs that share a node should not share a port. This range lies below the ephemeral one.
    uint64_t job = 0;
    for (const char* name : {"SLURM_JOB_ID", "PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid"})
      job = Hash(job, Lookup(environment, name));
    if (world.launcher == "srun") job = Hash(job, Lookup(environment, "SLURM_STEP_ID"));
    // A requeued job keeps its ID and numbers its steps anew, and a frozen rank 0 may still hold the earlier port.
    if (environment.contains("SLURM_RESTART_COUNT")) job = Hash(job, Lookup(environment, "SLURM_RESTART_COUNT"));
    world.master_port = 20000 + static_cast<int>(job % 10000);
  }
  world.launcher_serves = Lookup(environment, "TORCHELASTIC_USE_AGENT_STORE") == "True";
  return absl::OkStatus();
}

// One name with its brackets, such as "r[1-2]n[01,03]".
bool ExpandName(std::string_view done, std::string_view rest, std::vector<std::string>& names) {
  const size_t open = rest.find('[');
  if (open == std::string_view::npos) {
    names.push_back(absl::StrCat(done, rest));
    return !names.back().empty() && names.size() < (1 << 20);
  }
  const size_t close = rest.find(']', open);
  if (close == std::string_view::npos) return false;
  for (const std::string_view range : absl::StrSplit(rest.substr(open + 1, close - open - 1), ',')) {
    const std::pair<std::string_view, std::string_view> ends = absl::StrSplit(range, '-');
    int first = 0;
    int last = 0;
    if (!absl::SimpleAtoi(ends.first, &first)) return false;
    if (!absl::SimpleAtoi(ends.second.empty() ? ends.first : ends.second, &last) || last < first) return false;
    for (int64_t i = first; i <= last; ++i) {
      const std::string start = absl::StrFormat("%s%s%0*d", done, rest.substr(0, open), ends.first.size(), i);
      if (!ExpandName(start, rest.substr(close + 1), names)) return false;
    }
  }
  return true;
}

}  // namespace

absl::StatusOr<std::vector<std::string>> ExpandNodeList(std::string_view list) {
  std::vector<std::string> names;
  bool in_brackets = false;
  for (size_t begin = 0, end = 0; end <= list.size(); ++end) {
    if (end < list.size() && (list[end] == '[' || list[end] == ']')) in_brackets = list[end] == '[';
    if (end < list.size() && (list[end] != ',' || in_brackets)) continue;
    if (!ExpandName("", list.substr(begin, end - begin), names)) {
      return BadInput("cannot read Slurm's node list '", list, "'. Set MASTER_ADDR to the name of rank 0's node.");
    }
    begin = end + 1;
  }
  return names;
}

absl::StatusOr<World> WorldFromEnvironment(const Environment& environment) {
  World world;
  for (const Launcher& launcher : kLaunchers) {
    if (!StartedBy(launcher, environment)) continue;
    RETURN_IF_ERROR(ReadRanks(launcher, environment, world));
    if (world.size > 1) RETURN_IF_ERROR(FindMaster(environment, world));
    break;
  }
  if (!environment.contains(kNprocIndexVariable)) return world;

  ASSIGN_OR_RETURN(const int count, Integer(environment, kNprocVariable, 1, 1024));
  ASSIGN_OR_RETURN(const int index, Integer(environment, kNprocIndexVariable, 0, count - 1));
  if (world.size == 1) {
    ASSIGN_OR_RETURN(world.master_port, Integer(environment, kStorePortVariable, 1, 65535));
    if (index == 0) {
      ASSIGN_OR_RETURN(world.master_socket, Integer(environment, kStoreSocketVariable, 0, 1 << 30));
    }
  }
  world.launcher += world.launcher.empty() ? "--nproc" : " and --nproc";
  world.rank = world.rank * count + index;
  world.size *= count;
  world.local_rank = world.local_rank * count + index;
  world.local_size *= count;
  return world;
}

}  // namespace dalle2
