#include "dalle2/training/device_kind.h"

#include <fstream>
#include <set>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "dalle2/kernels/dispatch.h"

namespace dalle2 {
namespace {

// What Linux says of the first processor.
std::map<std::string, std::string> CpuInfo() {
  std::map<std::string, std::string> fields;
  std::ifstream lines("/proc/cpuinfo");
  for (std::string line; std::getline(lines, line) && !line.empty();) {
    const std::pair<std::string_view, std::string_view> parts = absl::StrSplit(line, absl::MaxSplits(':', 1));
    fields.emplace(absl::StripAsciiWhitespace(parts.first), absl::StripAsciiWhitespace(parts.second));
  }
  return fields;
}

// Some libraries' variables name a device or a file, and differ from rank to rank. So this lists each one.
constexpr std::array kKernelVariables = {"ATEN_CPU_CAPABILITY",     "MKL_CBWR",
                                         "MKL_ENABLE_INSTRUCTIONS", "MKL_NUM_THREADS",
                                         "ONEDNN_MAX_CPU_ISA",      "DNNL_MAX_CPU_ISA",
                                         "NVIDIA_TF32_OVERRIDE",    "CUBLAS_WORKSPACE_CONFIG",
                                         "CUBLASLT_WORKSPACE_SIZE", "CUDNN_CONV_WSCAP_DBG"};

}  // namespace

std::string DeviceModel(at::Device device) {
  if (!device.is_cuda()) return CpuInfo()["model name"];
  const std::vector<Gpu> gpus = ListGpus().value_or(std::vector<Gpu>());
  return device.index() >= 0 && device.index() < std::ssize(gpus) ? gpus[device.index()].name : "GPU";
}

std::string DeviceModels(const Job& job) {
  const std::vector<std::string> all = job.group->AllGather(DeviceModel(job.device));
  return absl::StrJoin(std::set(all.begin(), all.end()), ", ");
}

std::string DeviceKind(const Job& job) {
  const Host host = Host::Real();
  std::string kind = absl::StrCat(DeviceModel(job.device), "\n", at::get_num_threads(), " ", WantsPlainForms(), "\n");
  // A cloud's processors may share one name. The libraries also choose block sizes by the cache.
  std::map<std::string, std::string> cpu = CpuInfo();
  for (const char* field : {"model name", "cpu family", "model", "cache size"})
    absl::StrAppend(&kind, cpu[field], "\n");
  absl::StrAppend(&kind, at::get_cpu_capability(), "\n");
  for (const char* name : kKernelVariables) absl::StrAppend(&kind, Lookup(host.environment, name), "\n");
  if (job.device.is_cuda())
    absl::StrAppend(&kind, host.Read("/sys/module/nvidia/version"), " ", at::globalContext().allowTF32CuBLAS());
  return kind;
}

}  // namespace dalle2
