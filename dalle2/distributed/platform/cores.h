// Shares a node's cores among its ranks. A CPU here is what Linux numbers: a hardware thread.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "dalle2/distributed/platform/host.h"

namespace dalle2 {

using Cpus = std::vector<int>;

// From "0-3,8".
Cpus ParseCpuList(std::string_view list);

// Those that this process may run on. With a GPU, only those next to it, unless none is allowed.
Cpus CandidateCpus(const Host& host, const std::string& gpu_pci_address);

// The `index`th of `ranks` equal shares. The hardware threads of a core stay together.
Cpus ShareOf(const Host& host, const Cpus& cpus, int index, int ranks);

// How many threads can compute at once on `cpus`: one for each core, within this rank's part of a cgroup's quota.
int UsableCores(const Host& host, const Cpus& cpus, int ranks_on_node);

// Binds every thread of this process. Threads that start later inherit it.
void BindTo(const Cpus& cpus);

}  // namespace dalle2
