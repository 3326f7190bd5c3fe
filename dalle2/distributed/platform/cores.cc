#include "dalle2/distributed/platform/cores.h"

#include <sched.h>

#include <algorithm>
#include <map>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"

namespace dalle2 {
namespace {

// In the order of their first hardware threads.
std::vector<Cpus> Cores(const Host& host, const Cpus& cpus) {
  std::map<int, Cpus> by_first;
  for (const int cpu : cpus) {
    const Cpus siblings =
        ParseCpuList(host.Read(absl::StrCat("/sys/devices/system/cpu/cpu", cpu, "/topology/thread_siblings_list")));
    by_first[siblings.empty() ? cpu : siblings[0]].push_back(cpu);
  }
  std::vector<Cpus> cores;
  cores.reserve(by_first.size());
  for (auto& [first, core] : by_first) cores.push_back(std::move(core));
  return cores;
}

// In cores, or 0 for none. A container sees its own cgroup at the root, of version 2 or 1.
double CpuQuota(const Host& host) {
  std::pair<std::string, std::string> text = absl::StrSplit(host.Read("/sys/fs/cgroup/cpu.max"), ' ');
  if (text.first.empty())
    text = {host.Read("/sys/fs/cgroup/cpu/cpu.cfs_quota_us"), host.Read("/sys/fs/cgroup/cpu/cpu.cfs_period_us")};
  double quota = 0;
  double period = 0;
  return absl::SimpleAtod(text.first, &quota) && absl::SimpleAtod(text.second, &period) && quota > 0 ? quota / period
                                                                                                     : 0;
}

Cpus AllowedCpus(const Host& host) {
  for (std::string_view line : absl::StrSplit(host.Read("/proc/self/status"), '\n')) {
    if (absl::ConsumePrefix(&line, "Cpus_allowed_list:")) return ParseCpuList(line);
  }
  // Some sandboxes leave that line out.
  cpu_set_t set;
  CPU_ZERO(&set);
  sched_getaffinity(0, sizeof set, &set);
  Cpus cpus;
  for (int cpu = 0; cpu < CPU_SETSIZE; ++cpu) {
    if (CPU_ISSET(cpu, &set)) cpus.push_back(cpu);
  }
  return cpus;
}

}  // namespace

Cpus ParseCpuList(std::string_view list) {
  Cpus cpus;
  for (const std::string_view range : absl::StrSplit(list, ',', absl::SkipWhitespace())) {
    const std::pair<std::string_view, std::string_view> ends = absl::StrSplit(range, '-');
    int first = 0;
    int last = 0;
    if (!absl::SimpleAtoi(ends.first, &first) ||
        !absl::SimpleAtoi(ends.second.empty() ? ends.first : ends.second, &last))
      continue;
    for (int cpu = first; cpu <= last && cpu < CPU_SETSIZE; ++cpu) cpus.push_back(cpu);
  }
  return cpus;
}

Cpus CandidateCpus(const Host& host, const std::string& gpu_pci_address) {
  Cpus allowed = AllowedCpus(host);
  // That list may name CPUs that are not plugged in.
  if (const Cpus online = ParseCpuList(host.Read("/sys/devices/system/cpu/online")); !online.empty()) {
    std::erase_if(allowed, [&](int cpu) { return !std::ranges::binary_search(online, cpu); });
  }
  if (gpu_pci_address.empty()) return allowed;
  Cpus near;
  std::ranges::set_intersection(allowed,
                                ParseCpuList(host.Read("/sys/bus/pci/devices/" + gpu_pci_address + "/local_cpulist")),
                                std::back_inserter(near));
  return near.empty() ? allowed : near;
}

Cpus ShareOf(const Host& host, const Cpus& cpus, int index, int ranks) {
  const std::vector<Cpus> cores = Cores(host, cpus);
  // With more ranks than cores, the kernel balances them better than a fixed share would.
  const auto each = static_cast<int>(cores.size()) / ranks;
  if (each == 0) return cpus;
  Cpus share;
  for (int core = index * each; core < (index + 1) * each; ++core)
    share.insert(share.end(), cores[core].begin(), cores[core].end());
  std::ranges::sort(share);
  return share;
}

int UsableCores(const Host& host, const Cpus& cpus, int ranks_on_node) {
  auto cores = static_cast<int>(Cores(host, cpus).size());
  if (const double quota = CpuQuota(host); quota > 0) cores = std::min(cores, static_cast<int>(quota / ranks_on_node));
  return std::max(cores, 1);
}

void BindTo(const Cpus& cpus) {
  cpu_set_t set;
  CPU_ZERO(&set);
  for (const int cpu : cpus) CPU_SET(cpu, &set);
  for (const std::filesystem::path& task : Host().List("/proc/self/task")) {
    // Binding is for speed only, so a refusal is no error.
    if (int thread = 0; absl::SimpleAtoi(task.filename().string(), &thread))
      sched_setaffinity(thread, sizeof set, &set);
  }
}

}  // namespace dalle2
