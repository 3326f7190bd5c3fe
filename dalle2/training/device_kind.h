// What decides how a rank rounds. Healthy ranks of two kinds may give other bits for the same work.
#pragma once

#include <string>

#include "dalle2/distributed/job.h"

namespace dalle2 {

// Such as "NVIDIA H100 80GB HBM3", or the CPU's name.
std::string DeviceModel(at::Device device);

// Those of all ranks, which all call it, with commas between them.
std::string DeviceModels(const Job& job);

// A text that is equal on ranks that must give the same bits. It has the device and its driver, the host's CPU, which
// draws the noise, the number of threads, and the settings that choose kernels.
std::string DeviceKind(const Job& job);

}  // namespace dalle2
