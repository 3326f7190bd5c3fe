// The counters, and the file that a process writes them to when it ends. report.py reads it.

#include <cxxabi.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cinttypes>
#include <cstdio>
#include <map>

#include "tools/null_gpu/common.h"

namespace null_gpu {
namespace {

using Counters = std::map<std::pair<std::string, std::string>, Counter>;

}  // namespace

Counter& CounterOf(const char* kind, const std::string& name) {
  const Lock lock;
  return Global<Counters>()[{kind, name}];
}

// Each line has a kind, a count and a name, between tabs.
extern "C" void NullGpuReport(const char* path) {
  const Lock lock;
  FILE* file = fopen(path, "w");
  if (file == nullptr) return perror(path);
  for (const auto& [key, count] : Global<Counters>()) {
    if (count == 0) continue;
    const auto& [kind, name] = key;
    char* demangled = abi::__cxa_demangle(name.c_str(), nullptr, nullptr, nullptr);
    fprintf(file, "%s\t%" PRId64 "\t%s\n", kind.c_str(), count.load(), demangled == nullptr ? name.c_str() : demangled);
    free(demangled);
  }
  fclose(file);
}

namespace {

__attribute__((destructor)) void ReportAtExit() {
  const char* prefix = getenv("NULL_GPU_REPORT");
  if (prefix == nullptr || CounterOf("peak", "device bytes") == 0) return;
  NullGpuReport((prefix + ("." + std::to_string(getpid()))).c_str());
}

}  // namespace

// dalle2 ends with _exit, which runs no destructors.
extern "C" void _exit(int status) {  // NOLINT(bugprone-reserved-identifier)
  ReportAtExit();
  for (;;) syscall(SYS_exit_group, status);
}

}  // namespace null_gpu
