// Which NVIDIA driver to use: the host's, the bundled cuda-compat, or none.
//
// The image and the tarball have CUDA 12, which runs on driver 525 and later, and on the V100 and later.
// The wheel has CUDA 13, which runs on driver 580 and later, and on the T4 and later.
//
// cuda-compat is a newer user-mode driver for an older kernel module. Only the image and the tarball have it. It works
// on data-centre GPUs only, and fails on a kernel module that is newer than itself, so it must be chosen at start-up.
#pragma once

#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "dalle2/config/config.pb.h"
#include "dalle2/distributed/platform/host.h"

namespace dalle2 {

// What a build's version of CUDA asks of a node.
struct CudaBuild {
  // From CudaVersion(): "12.9", or "" in a build without CUDA.
  static CudaBuild Of(std::string_view cuda_version);

  int major = 0;              // 0 without CUDA.
  int oldest_driver = 0;      // Its branch, such as 525.
  int oldest_capability = 0;  // 70 for V100.
  std::string_view oldest_gpu;
  bool has_compat = false;  // Whether the packages of this build bundle cuda-compat.
};

struct Driver {
  enum class Kind { kAbsent, kHost, kCompat };

  std::string Describe() const;

  Kind kind = Kind::kAbsent;
  std::string version;  // Of the kernel module.
};

// In a build with cuda-compat, a driver that is too old even for that is an error that names the driver that is needed.
// Other builds try any driver, because the site may have a cuda-compat of its own on the library path.
// DALLE2_DRIVER=host or compat forces the choice.
absl::StatusOr<Driver> ChooseDriver(const CudaBuild& build, const Host& host);

// Why CUDA may fail with this driver, and the cure. It is "" if NVIDIA supports the combination.
std::string DriverWarning(const CudaBuild& build, const Driver& driver);

// An error if the build has no machine code for a GPU of this compute capability.
absl::Status CheckGpuIsSupported(const CudaBuild& build, std::string_view name, int capability);

// Loads cuda-compat if that was chosen. It must come before the first CUDA call.
absl::Status LoadDriver(const Driver& driver, const Host& host);

// What to do about `error`, which CUDA gave with this driver.
absl::Status ExplainDriverError(const CudaBuild& build, const Driver& driver, const absl::Status& error);

// For when no GPU can be used: the reason, if the run may go on on the CPU, and an error if a GPU was asked for.
absl::StatusOr<std::string> WhyNoGpu(TrainConfig::Device wanted, const CudaBuild& build, const Host& host);

}  // namespace dalle2
