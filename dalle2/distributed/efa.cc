#include "dalle2/distributed/efa.h"

#include <dlfcn.h>

#include <algorithm>
#include <cstdlib>

#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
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
