#include "dalle2/distributed/platform/driver.h"

#include <dlfcn.h>

#include <algorithm>
#include <array>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "dalle2/base/logging.h"
#include "dalle2/base/status.h"

namespace dalle2 {
namespace {

constexpr CudaBuild kCuda12 = {
    .major = 12, .oldest_driver = 525, .oldest_capability = 70, .oldest_gpu = "V100", .has_compat = true};
constexpr CudaBuild kCuda13 = {.major = 13, .oldest_driver = 580, .oldest_capability = 75, .oldest_gpu = "T4"};

constexpr int kCompatDriver = 575;        // That of cuda-compat 12.9.
constexpr int kOldestCompatBranch = 470;  // The oldest long-term branch that any cuda-compat 12 ran on.
// The older branches on which NVIDIA's own CUDA 12.9 images agree to start, as their NVIDIA_REQUIRE_CUDA lists them.
constexpr std::array kSupportedCompatBranches = {535, 550, 560, 565, 570};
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

// 535 for "535.183.01", and 0 for a text that is no version.
int Major(std::string_view version) {
  int major = 0;
  return absl::SimpleAtoi(version.substr(0, version.find('.')), &major) ? major : 0;
}

std::string DriverNeeded(const CudaBuild& build) {
  return absl::StrCat("CUDA ", build.major, " needs ", build.oldest_driver, " or later");
}

std::string CureForOldDriver(const CudaBuild& build) {
  if (build.major == kCuda12.major) return "Ask for a newer driver.";
  return absl::StrCat("Ask for a newer driver, or use dalle2's CUDA image or tarball, whose ", DriverNeeded(kCuda12),
                      ".");
}

}  // namespace

CudaBuild CudaBuild::Of(std::string_view cuda_version) {
  if (cuda_version.empty()) return {};
  const int major = Major(cuda_version);
  CHECK(major == kCuda12.major || major == kCuda13.major) << "Add the needs of CUDA " << cuda_version << " here.";
  return major == kCuda12.major ? kCuda12 : kCuda13;
}

std::string Driver::Describe() const {
  if (kind == Kind::kAbsent) return "no NVIDIA driver";
  return absl::StrCat("driver ", version, kind == Kind::kCompat ? " through cuda-compat" : "");
}

absl::StatusOr<Driver> ChooseDriver(const CudaBuild& build, const Host& host) {
  const std::string forced = Lookup(host.environment, "DALLE2_DRIVER");
  if (!forced.empty() && forced != "host" && forced != "compat") {
    return BadInput("DALLE2_DRIVER is '", forced, "'. It must be host or compat, or not set.");
  }
  const std::string version = KernelModuleVersion(host);
  const int major = Major(version);
  if (major == 0) return Driver{};
  if (forced == "compat" && !build.has_compat) {
    return BadInput("DALLE2_DRIVER is compat, but cuda-compat comes with the CUDA image and tarball only. Unset it.");
  }
  const bool needs_compat = build.has_compat && major < build.oldest_driver;
  if (forced == "host" || (forced.empty() && !needs_compat)) return Driver{Driver::Kind::kHost, version};

  std::string obstacle;
  if (const std::string model = ConsumerGpu(host); !model.empty()) {
    obstacle = absl::StrCat("works on data-centre GPUs only, and this is a ", model);
  } else if (major < kOldestCompatBranch || major > kCompatDriver) {
    obstacle = absl::StrCat("is tried on drivers ", kOldestCompatBranch, " to ", kCompatDriver, " only");
  } else if (!host.Has(CompatFolder(host) / "libcuda.so.1")) {
    obstacle = "comes with the CUDA image and tarball only";
  } else {
    return Driver{Driver::Kind::kCompat, version};
  }
  if (!needs_compat) {
    return BadInput("DALLE2_DRIVER is compat on driver ", version, ", but cuda-compat ", obstacle, ". Unset it.");
  }
  return BadInput("this node has NVIDIA driver ", version, ", and ", DriverNeeded(build), ". cuda-compat ", obstacle,
                  ". ", CureForOldDriver(build), kUseCpu);
}

std::string DriverWarning(const CudaBuild& build, const Driver& driver) {
  if (driver.kind == Driver::Kind::kAbsent)
    return absl::StrCat("On a GPU node, ask for ", build.oldest_driver, " or later.");
  const int major = Major(driver.version);
  if (driver.kind == Driver::Kind::kHost) {
    if (major >= build.oldest_driver) return "";
    return absl::StrCat(DriverNeeded(build), ", unless the site supplies a cuda-compat for it. ",
                        CureForOldDriver(build));
  }
  if (major == kCompatDriver || std::ranges::count(kSupportedCompatBranches, major) > 0) return "";
  const std::string cure = major < build.oldest_driver
                               ? absl::StrCat("Ask for driver ", build.oldest_driver, " or later.")
                               : "Unset DALLE2_DRIVER.";
  return absl::StrCat("NVIDIA lists cuda-compat 12.9 for drivers ", absl::StrJoin(kSupportedCompatBranches, ", "),
                      " only. ", cure);
}

absl::Status CheckGpuIsSupported(const CudaBuild& build, std::string_view name, int capability) {
  if (capability >= build.oldest_capability) return absl::OkStatus();
  if (capability < kCuda12.oldest_capability) {
    return BadInput(name, " is older than the ", kCuda12.oldest_gpu, ", the oldest GPU that dalle2 supports.");
  }
  return BadInput(name, " is older than the ", build.oldest_gpu, ", the oldest GPU that CUDA ", build.major,
                  " has code for. Use dalle2's CUDA image or tarball, which have CUDA 12.", kUseCpu);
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

absl::Status ExplainDriverError(const CudaBuild& build, const Driver& driver, const absl::Status& error) {
  if (driver.kind == Driver::Kind::kCompat) {
    return BadInput(error.message(), " This node has NVIDIA driver ", driver.version,
                    ", which cuda-compat does not support. ", "Ask for driver ", build.oldest_driver, " or later.",
                    kUseCpu);
  }
  const bool too_old = driver.kind == Driver::Kind::kHost && Major(driver.version) < build.oldest_driver;
  const std::string cure = too_old ? CureForOldDriver(build)
                                   : "Check that nvidia-smi works, and that LD_LIBRARY_PATH names no other libcuda.";
  return BadInput(error.message(), " This node has ", driver.Describe(), ", and ", DriverNeeded(build), ". ", cure,
                  kUseCpu);
}

absl::StatusOr<std::string> WhyNoGpu(TrainConfig::Device wanted, const CudaBuild& build, const Host& host) {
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
  if (build.major == 0) {
    reason = "this build has no CUDA (--config=cuda adds it)";
  } else if (visible != host.environment.end() && (visible->second.empty() || visible->second == "-1")) {
    reason = "CUDA_VISIBLE_DEVICES hides all GPUs";
  } else if (!version.empty()) {
    // A CUDA build on a GPU node: nobody means to train on its CPU.
    return BadInput("this node has NVIDIA driver ", version,
                    ", but no GPU is visible. Pass --nv to Apptainer or --gpus=all ",
                    "to Docker, ask Slurm for GPUs, and check CUDA_VISIBLE_DEVICES.", kUseCpu);
  } else if (HasNvidiaCard(host)) {
    reason = absl::StrCat("this node's GPU has no NVIDIA driver, and ", DriverNeeded(build));
  } else {
    reason = "no GPU was found";
  }
  if (asker.empty()) return reason;
  return BadInput(asker, ", but ", reason, ".", kUseCpu);
}

}  // namespace dalle2
