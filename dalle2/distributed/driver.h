// Which NVIDIA driver to use: the host's, the bundled cuda-compat, or none.
//
// CUDA 12 runs on driver 525 and later. cuda-compat is a newer user-mode driver for an older kernel module. It works on
// data-centre GPUs only, and fails on a kernel module that is newer than itself, so it must be chosen at start-up.
#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "dalle2/config/config.pb.h"
#include "dalle2/distributed/host.h"

namespace dalle2 {

struct Driver {
  enum class Kind { kAbsent, kHost, kCompat };

  std::string Describe() const;

  Kind kind = Kind::kAbsent;
  std::string version;  // Of the kernel module.
};

// A driver that is too old is an error that names it and the one that is needed. DALLE2_DRIVER=host or compat forces
// the choice.
absl::StatusOr<Driver> ChooseDriver(const Host& host);

// Loads cuda-compat if that was chosen. It must come before the first CUDA call.
absl::Status LoadDriver(const Driver& driver, const Host& host);

// What to do about `error`, which CUDA gave with this driver.
absl::Status ExplainDriverError(const Driver& driver, const absl::Status& error);

// For when no GPU can be used: the reason, if the run may go on on the CPU, and an error if a GPU was asked for.
absl::StatusOr<std::string> WhyNoGpu(TrainConfig::Device wanted, bool built_with_cuda, const Host& host);

}  // namespace dalle2
