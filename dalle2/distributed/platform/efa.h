// AWS's Elastic Fabric Adapter. NCCL reaches it through the aws-ofi-nccl plugin and libfabric, which come from the host
// or from the user. Without them NCCL falls back to TCP and says nothing.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "dalle2/distributed/platform/host.h"

namespace dalle2 {

struct Efa {
  // The obstacles and the topology's fault, to follow "EFA is here, but". It is "" if there are none.
  std::string Fault() const;

  int devices = 0;
  std::filesystem::path plugin;
  std::filesystem::path libfabric;
  // Each says why NCCL would use TCP, and the cure. There are none on a node without EFA.
  std::vector<std::string> obstacles;
  // Some instance types hide their PCI layout, so the plugin has a file that tells NCCL which adapter is near which
  // GPU. It is empty if the instance needs none, or if the user has set NCCL_TOPO_FILE.
  std::filesystem::path topology;
  // Not empty if that file is missing: what that costs, and the cure. NCCL would still use EFA.
  std::string topology_fault;
};

// From files and variables alone.
Efa FindEfa(const Host& host);

// Loads what was found and points NCCL at it, or adds an obstacle. With `require`, NCCL fails where it would fall back.
void LoadEfa(Efa& efa, const Host& host, bool require);

// A line for each setting from old job scripts that now does harm or nothing.
std::vector<std::string> OutdatedSettings(const Environment& environment);

// The soft limit on locked memory in bytes, or -1 if there is none.
int64_t LockedMemoryLimit(const Host& host);

}  // namespace dalle2
