#include "dalle2/distributed/platform/efa.h"

#include <dlfcn.h>

#include <algorithm>
#include <cstdlib>
#include <map>

#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"

namespace dalle2 {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kAmazonVendor = "0x1d0f";
constexpr uint32_t kOldestLibfabric = 1 << 16 | 22;
constexpr std::string_view kSupply =
    "Bind the host's /opt/amazon into the container, or set DALLE2_EFA_DIR to a folder that holds it.";

// The user's own first, then the layer that the image may have, and then where AWS's installer puts them.
std::vector<fs::path> LibraryFolders(const Host& host) {
  std::vector<fs::path> prefixes;
  for (const fs::path& base : {fs::path(Lookup(host.environment, "DALLE2_EFA_DIR")), host.installation / "efa",
                               fs::path("/opt/amazon"), fs::path("/opt/aws-ofi-nccl")}) {
    if (!base.empty()) prefixes.insert(prefixes.end(), {base, base / "ofi-nccl", base / "efa"});
  }
  std::vector<fs::path> folders;
  for (const fs::path& prefix : prefixes) {
    folders.insert(folders.end(), {prefix, prefix / "lib", prefix / "lib64", prefix / "lib/x86_64-linux-gnu"});
  }
  for (const std::string_view folder :
       absl::StrSplit(Lookup(host.environment, "LD_LIBRARY_PATH"), ':', absl::SkipEmpty())) {
    folders.emplace_back(folder);
  }
  return folders;
}

fs::path FindLibrary(const Host& host, const std::vector<std::string>& names) {
  for (const fs::path& folder : LibraryFolders(host)) {
    for (const std::string& name : names) {
      if (host.Has(folder / name)) return folder / name;  // An absolute name replaces the folder.
    }
  }
  return {};
}

// The instance types that have a topology file, as aws-ofi-nccl's src/platform-aws.cpp lists them. Or "".
std::string TopologyFileName(const Host& host) {
  const std::map<std::string, std::string> files = {{"g5.48xlarge", "g5.48xl-topo.xml"},
                                                    {"p4d.24xlarge", "p4d-24xl-topo.xml"},
                                                    {"p4de.24xlarge", "p4de-24xl-topo.xml"}};
  std::string type = Lookup(host.environment, "OFI_NCCL_FORCE_PRODUCT_NAME");
  if (type.empty()) type = host.Read("/sys/devices/virtual/dmi/id/product_name");
  return files.contains(type) ? files.at(type) : "";
}

// The prefixes that may hold the plugin's share/ folder: its own first, and then those of other installations.
std::vector<fs::path> TopologyPrefixes(const Host& host, const fs::path& plugin) {
  std::error_code error;
  const fs::path link_target = fs::read_symlink(host.At(plugin), error);
  std::vector<fs::path> prefixes;
  for (const fs::path& file : {plugin, error ? plugin : (plugin.parent_path() / link_target).lexically_normal()}) {
    // The plugin is in PREFIX, PREFIX/lib or PREFIX/lib/x86_64-linux-gnu.
    const fs::path folder = file.parent_path();
    prefixes.insert(prefixes.end(), {folder, folder.parent_path(), folder.parent_path().parent_path()});
  }
  std::ranges::copy(LibraryFolders(host), std::back_inserter(prefixes));
  return prefixes;
}

// The plugin sets NCCL_TOPO_FILE to a path that was compiled into it, which is wrong once it has been moved.
void FindTopology(const Host& host, Efa& efa) {
  constexpr std::string_view kCost = "so NCCL may not use GPUDirect RDMA or the adapter nearest to each GPU";
  if (host.environment.contains("NCCL_TOPO_FILE")) {
    const std::string named = host.environment.at("NCCL_TOPO_FILE");
    if (named.empty() || !host.Has(fs::absolute(named))) {
      efa.topology_fault =
          absl::StrCat("NCCL_TOPO_FILE is '", named, "', which does not exist, ", kCost, ". Unset it.");
    }
    return;
  }
  const std::string name = TopologyFileName(host);
  if (name.empty() || efa.plugin.empty()) return;
  const fs::path file = fs::path("share/aws-ofi-nccl/xml") / name;
  for (const fs::path& prefix : TopologyPrefixes(host, efa.plugin)) {
    if (host.Has(prefix / file)) {
      efa.topology = prefix / file;
      return;
    }
  }
  efa.topology_fault = absl::StrCat("the plugin ", efa.plugin.string(), " lacks its topology file ", file.string(),
                                    ", ", kCost, ". Copy the plugin's share folder with it, or set NCCL_TOPO_FILE.");
}

void CheckVariables(const Environment& environment, std::vector<std::string>& obstacles) {
  const std::string net = Lookup(environment, "NCCL_NET");
  if (!net.empty() && !absl::StrContainsIgnoreCase(net, "libfabric") && !absl::EqualsIgnoreCase(net, "ofi")) {
    obstacles.push_back(absl::StrCat("NCCL_NET is ", net, ". Unset it."));
  }
  const std::string provider = Lookup(environment, "FI_PROVIDER");
  if (!provider.empty() && provider.starts_with('^') == absl::StrContains(provider, "efa")) {
    obstacles.push_back(absl::StrCat("FI_PROVIDER is ", provider, ". Unset it."));
  }
}

}  // namespace

std::string Efa::Fault() const {
  if (obstacles.empty()) return topology_fault;
  const std::string text = "NCCL would fall back to TCP: " + absl::StrJoin(obstacles, " Also, ");
  return topology_fault.empty() ? text : absl::StrCat(text, " Also, ", topology_fault);
}

int64_t LockedMemoryLimit(const Host& host) {
  for (const std::string_view line : absl::StrSplit(host.Read("/proc/self/limits"), '\n')) {
    const std::vector<std::string_view> words = absl::StrSplit(line, ' ', absl::SkipEmpty());
    int64_t bytes = 0;
    if (line.starts_with("Max locked memory") && words.size() > 3 && absl::SimpleAtoi(words[3], &bytes)) return bytes;
  }
  return -1;
}

Efa FindEfa(const Host& host) {
  Efa efa;
  const auto count_in = [&](const fs::path& folder, const auto& is_efa) {
    return static_cast<int>(std::ranges::count_if(host.List(folder), is_efa));
  };
  efa.devices = count_in("/sys/class/infiniband",
                         [&](const fs::path& device) { return host.Read(device / "device/vendor") == kAmazonVendor; });
  if (efa.devices == 0) {
    efa.devices = count_in("/sys/bus/pci/devices", [&](const fs::path& device) {
      return host.Read(device / "vendor") == kAmazonVendor && host.Read(device / "device").starts_with("0xefa");
    });
    if (efa.devices == 0) return efa;
    efa.obstacles.emplace_back("the efa kernel module is not loaded. Run AWS's EFA installer on the host.");
  } else if (host.List("/dev/infiniband").empty()) {
    efa.obstacles.emplace_back("/dev/infiniband is missing. Give Docker --device=/dev/infiniband.");
  }

  const std::string named = Lookup(host.environment, "NCCL_NET_PLUGIN");
  if (named.empty()) {
    efa.plugin = FindLibrary(host, {"libnccl-net-ofi.so", "libnccl-net.so"});
    if (efa.plugin.empty()) efa.obstacles.push_back(absl::StrCat("the aws-ofi-nccl plugin is missing. ", kSupply));
  } else {
    efa.plugin = FindLibrary(host, {named, absl::StrCat("libnccl-net-", named, ".so")});
    if (efa.plugin.empty())
      efa.obstacles.push_back(absl::StrCat("NCCL_NET_PLUGIN is ", named, ", and there is no such plugin. Unset it."));
  }
  efa.libfabric = FindLibrary(host, {"libfabric.so.1"});
  if (efa.libfabric.empty()) efa.obstacles.push_back(absl::StrCat("libfabric is missing. ", kSupply));
  if (const int64_t limit = LockedMemoryLimit(host); limit >= 0) {
    efa.obstacles.push_back(absl::StrCat("locked memory is limited to ", limit >> 10,
                                         " KiB. Run ulimit -l unlimited, or give Docker --ulimit memlock=-1."));
  }
  CheckVariables(host.environment, efa.obstacles);
  FindTopology(host, efa);
  return efa;
}

void LoadEfa(Efa& efa, const Host& host, bool require) {
  if (efa.plugin.empty() || efa.libfabric.empty()) return;
  // The two come from elsewhere and do not search our folder, but they will find what is already loaded.
  for (const char* name : {"libibverbs.so.1", "libefa.so.1", "librdmacm.so.1", "libhwloc.so.15", "libatomic.so.1"}) {
    dlopen(name, RTLD_LAZY | RTLD_GLOBAL);
  }
  const auto load = [&](const fs::path& path) {
    void* library = dlopen(host.At(path).c_str(), RTLD_NOW | RTLD_GLOBAL);
    if (library == nullptr) efa.obstacles.push_back(absl::StrCat(dlerror(), ". Supply what it needs beside it."));
    return library;
  };
  void* libfabric = load(efa.libfabric);
  if (libfabric == nullptr) return;
  const auto version = reinterpret_cast<uint32_t (*)()>(dlsym(libfabric, "fi_version"));
  if (const uint32_t found = version == nullptr ? 0 : version(); found < kOldestLibfabric) {
    efa.obstacles.push_back(absl::StrCat(efa.libfabric.string(), " is version ", found >> 16, ".", found & 0xffff,
                                         ", and 1.22 is needed. Update AWS's EFA installer."));
    return;
  }
  void* plugin = load(efa.plugin);
  if (plugin == nullptr) return;
  // A plugin exports a table for each version of NCCL's interface, and its first member is the network's name.
  for (int interface = 16; interface >= 6; --interface) {
    const auto* name =
        static_cast<const char* const*>(dlsym(plugin, absl::StrCat("ncclNetPlugin_v", interface).c_str()));
    if (name == nullptr) continue;
    setenv("NCCL_NET_PLUGIN", host.At(efa.plugin).c_str(), 1);
    if (!efa.topology.empty()) setenv("NCCL_TOPO_FILE", host.At(efa.topology).c_str(), 0);
    if (require) setenv("NCCL_NET", *name, 0);
    return;
  }
  efa.obstacles.push_back(absl::StrCat(efa.plugin.string(), " is too old for this NCCL. Update aws-ofi-nccl."));
}

std::vector<std::string> OutdatedSettings(const Environment& environment) {
  std::vector<std::string> lines;
  const auto note = [&](const char* name, std::string_view verdict) {
    if (environment.contains(name))
      lines.push_back(absl::StrCat(name, "=", environment.at(name), " ", verdict, ". Remove it."));
  };
  if (absl::EqualsIgnoreCase(Lookup(environment, "NCCL_PROTO"), "simple")) {
    note("NCCL_PROTO", "turns off NCCL's low-latency protocols, which the EFA plugin now chooses itself");
  }
  note("NCCL_TREE_THRESHOLD", "no longer exists");
  for (const char* name : {"FI_EFA_USE_DEVICE_RDMA", "FI_EFA_FORK_SAFE", "FI_EFA_ENABLE_SHM_TRANSFER"})
    note(name, "is no longer needed");
  if (Lookup(environment, "FI_PROVIDER") == "efa") note("FI_PROVIDER", "is no longer needed");
  return lines;
}

}  // namespace dalle2
