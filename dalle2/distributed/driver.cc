#include "dalle2/distributed/driver.h"

#include <dlfcn.h>

#include <algorithm>
#include <array>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "dalle2/base/status.h"

namespace dalle2 {
namespace {

constexpr int kOldestDriver = 525;
constexpr int kCompatDriver = 575;        // That of cuda-compat 12.9.
constexpr int kOldestCompatBranch = 470;  // The oldest long-term branch that any cuda-compat 12 ran on.
constexpr std::string_view kUseCpu = " To train on the CPU, set train.device=cpu.";

// The first word such as 535.183.01. The closed and the open module word their line differently.
std::string KernelModuleVersion(const Host& host) {
  const std::string text = host.Read("/proc/driver/nvidia/version");
  for (const std::string_view word : absl::StrSplit(text.substr(0, text.find('\n')), ' ', absl::SkipEmpty())) {
    if (absl::StrContains(word, '.') && word.find_first_not_of("0123456789.") == std::string_view::npos)
      return std::string(word);
  }
  return host.Read("/sys/module/nvidia/version");
}

// The first GPU that is not made for data centres, or "".
std::string ConsumerGpu(const Host& host) {
  for (const std::filesystem::path& gpu : host.List("/proc/driver/nvidia/gpus")) {
    const std::string text = host.Read(gpu / "information");
    const std::string line = text.substr(0, text.find('\n'));
    const std::string_view model = absl::StripAsciiWhitespace(std::string_view(line).substr(line.find(':') + 1));
    for (const char* brand : {"GeForce", "TITAN", "Quadro", "RTX"}) {
      if (absl::StrContainsIgnoreCase(model, brand)) return std::string(model);
    }
  }
  return "";
}

bool HasNvidiaCard(const Host& host) {
  return std::ranges::any_of(host.List("/sys/bus/pci/devices"), [&](const std::filesystem::path& device) {
    return host.Read(device / "vendor") == "0x10de" && host.Read(device / "class").starts_with("0x03");
  });
}

std::filesystem::path CompatFolder(const Host& host) { return host.installation / "cuda-compat"; }

}  // namespace

std::string Driver::Describe() const {
  if (kind == Kind::kAbsent) return "no NVIDIA driver";
  return absl::StrCat("driver ", version, kind == Kind::kCompat ? " through cuda-compat" : "");
}

absl::StatusOr<Driver> ChooseDriver(const Host& host) {
  const std::string forced = Lookup(host.environment, "DALLE2_DRIVER");
  if (!forced.empty() && forced != "host" && forced != "compat") {
    return BadInput("DALLE2_DRIVER is '", forced, "'. It must be host or compat, or not set.");
  }
  const std::string version = KernelModuleVersion(host);
  int major = 0;
  if (!absl::SimpleAtoi(version.substr(0, version.find('.')), &major)) return Driver{};
  if (forced == "host" || (forced.empty() && major >= kOldestDriver)) return Driver{Driver::Kind::kHost, version};

  std::string obstacle;
  if (const std::string model = ConsumerGpu(host); !model.empty()) {
    obstacle = absl::StrCat("works on data-centre GPUs only, and this is a ", model);
  } else if (major < kOldestCompatBranch || major > kCompatDriver) {
    obstacle = absl::StrCat("works on drivers ", kOldestCompatBranch, " to ", kCompatDriver, " at most");
  } else if (!host.Has(CompatFolder(host) / "libcuda.so.1")) {
    obstacle = "comes with the CUDA image and tarball only";
  } else {
    return Driver{Driver::Kind::kCompat, version};
  }
  if (major >= kOldestDriver) {
    return BadInput("DALLE2_DRIVER is compat on driver ", version, ", but cuda-compat ", obstacle, ". Unset it.");
  }
  return BadInput("this node has NVIDIA driver ", version, ", and CUDA 12 needs ", kOldestDriver,
                  " or later. cuda-compat ", obstacle, ". Ask for a newer driver.", kUseCpu);
}

absl::Status LoadDriver(const Driver& driver, const Host& host) {
  if (driver.kind != Driver::Kind::kCompat) return absl::OkStatus();
  // CUDA asks for each of these by name, and then gets the one that is already loaded.
  for (const char* name : {"libcuda.so.1", "libnvidia-ptxjitcompiler.so.1", "libnvidia-nvvm.so.4"}) {
    const std::filesystem::path path = CompatFolder(host) / name;
    if (host.Has(path) && dlopen(host.At(path).c_str(), RTLD_NOW | RTLD_GLOBAL) == nullptr) {
      return Failure("cannot load cuda-compat: ", dlerror());
    }
  }
  return absl::OkStatus();
}

absl::Status ExplainDriverError(const Driver& driver, const absl::Status& error) {
  if (driver.kind == Driver::Kind::kCompat) {
    return BadInput(error.message(), " This node has NVIDIA driver ", driver.version,
                    ", which cuda-compat does not support. ", "Ask for driver ", kOldestDriver, " or later.", kUseCpu);
  }
  return BadInput(error.message(), " This node has ", driver.Describe(), ", and CUDA 12 needs ", kOldestDriver,
                  " or later. Check that nvidia-smi works, and that LD_LIBRARY_PATH names no other libcuda.", kUseCpu);
}

absl::StatusOr<std::string> WhyNoGpu(TrainConfig::Device wanted, bool built_with_cuda, const Host& host) {
  std::string asker = wanted == TrainConfig::cuda ? "train.device is cuda" : "";
  for (const char* name : {"SLURM_STEP_GPUS", "SLURM_JOB_GPUS", "SLURM_GPUS_ON_NODE"}) {
    // Zero is an index in the first two, and a count in the last.
    const std::string value = Lookup(host.environment, name);
    const bool none = value.empty() || (value == "0" && std::string_view(name).ends_with("NODE"));
    if (asker.empty() && !none) asker = "Slurm gave this job GPUs";
  }
  const std::string version = KernelModuleVersion(host);
  const auto visible = host.environment.find("CUDA_VISIBLE_DEVICES");
  std::string reason;
  if (!built_with_cuda) {
    reason = "this build has no CUDA (--config=cuda adds it)";
  } else if (visible != host.environment.end() && (visible->second.empty() || visible->second == "-1")) {
    reason = "CUDA_VISIBLE_DEVICES hides all GPUs";
  } else if (!version.empty()) {
    // A CUDA build on a GPU node: nobody means to train on its CPU.
    return BadInput("this node has NVIDIA driver ", version,
                    ", but no GPU is visible. Pass --nv to Apptainer or --gpus=all ",
                    "to Docker, ask Slurm for GPUs, and check CUDA_VISIBLE_DEVICES.", kUseCpu);
  } else if (HasNvidiaCard(host)) {
    reason = absl::StrCat("this node's GPU has no NVIDIA driver, and CUDA 12 needs ", kOldestDriver, " or later");
  } else {
    reason = "no GPU was found";
  }
  if (asker.empty()) return reason;
  return BadInput(asker, ", but ", reason, ".", kUseCpu);
}

}  // namespace dalle2
