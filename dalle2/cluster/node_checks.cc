#include "dalle2/cluster/node_checks.h"

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "dalle2/base/strings.h"

namespace dalle2 {
namespace {

using enum Finding::Verdict;

// A fault of the network between GPUs is only a warning for a job that would not use it.
Finding::Verdict NetworkFault(const Needs& needs) {
  return needs.efa || (needs.gpus && needs.several_nodes) ? kFailure : kWarning;
}

Finding CheckInfiniband(const Host& host, const Needs& needs) {
  const std::vector<std::filesystem::path> adapters = host.List("/sys/class/infiniband");
  if (adapters.empty() && needs.gpus && needs.several_nodes) {
    return {"fabric", kWarning,
            "no InfiniBand or EFA, so NCCL will use TCP. Ask for nodes with one, or accumulate more for each step."};
  }
  if (adapters.empty()) return {"fabric", kOk, "no InfiniBand or EFA, and this job needs neither"};
  int active = 0;
  for (const std::filesystem::path& adapter : adapters) {
    for (const std::filesystem::path& port : host.List(adapter / "ports")) {
      if (absl::StrContains(host.Read(port / "state"), " ACTIVE")) ++active;
    }
  }
  std::string fault;
  if (active == 0) {
    fault = "no InfiniBand port is active. Tell the site, and leave this node out.";
  } else if (host.List("/dev/infiniband").empty()) {
    fault = "/dev/infiniband is missing. Give Docker --device=/dev/infiniband, and do not give Apptainer --contain.";
  } else if (Lookup(host.environment, "NCCL_IB_DISABLE") == "1") {
    fault = "NCCL_IB_DISABLE=1 sends NCCL to TCP. Unset it.";
  }
  if (!fault.empty()) return {"fabric", NetworkFault(needs), fault};
  return {"fabric", kOk, absl::StrCat("InfiniBand, active ports: ", active)};
}

}  // namespace

Finding CheckFabric(const Host& host, const Efa& efa, const Needs& needs) {
  if (efa.devices == 0 && needs.efa) {
    return {"fabric", kFailure,
            "no EFA device. Turn EFA on for the instances (in ParallelCluster: Efa: Enabled: true)."};
  }
  if (efa.devices == 0) return CheckInfiniband(host, needs);
  if (!efa.Fault().empty()) return {"fabric", NetworkFault(needs), "EFA is here, but " + efa.Fault()};
  const std::vector<std::string> outdated = OutdatedSettings(host.environment);
  if (!outdated.empty()) return {"fabric", kWarning, "EFA is ready, but " + absl::StrJoin(outdated, " ")};
  const std::string topology = efa.topology.empty() ? "" : ", with the topology " + efa.topology.string();
  return {"fabric", kOk, absl::StrCat("EFA, devices: ", efa.devices, ", through ", efa.plugin.string(), topology)};
}

Finding CheckLockedMemory(const Host& host, const Needs& needs) {
  const int64_t limit = LockedMemoryLimit(host);
  if (limit < 0) return {"locked memory", kOk, "unlimited"};
  if (host.List("/sys/class/infiniband").empty())
    return {"locked memory", kOk, FormatBytes(limit) + ", which only RDMA would mind"};
  return {
      "locked memory", NetworkFault(needs),
      FormatBytes(limit) +
          ", and RDMA needs it unlimited. Run ulimit -l unlimited before srun, or give Docker --ulimit memlock=-1."};
}

Finding CheckSharedMemory(int64_t free_bytes, const Needs& needs) {
  const std::string found = FormatBytes(free_bytes) + " free in /dev/shm";
  if (free_bytes >= int64_t{1} << 30) return {"shared memory", kOk, found};
  if (!needs.gpus) return {"shared memory", kOk, found + ", which only NCCL would mind"};
  return {"shared memory", kFailure,
          found + ", and NCCL needs about 1 GiB. Give Docker --shm-size=1g or --ipc=host, or clear it out."};
}

}  // namespace dalle2
