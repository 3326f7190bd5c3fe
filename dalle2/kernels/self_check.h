// Runs each GPU kernel against its plain form, on the device at hand. See docs/gpu_kernels.md.
#pragma once

#include <map>
#include <string>

#include "dalle2/base/torch.h"
#include "dalle2/kernels/gpu/selection.h"

namespace dalle2 {

// Checks both passes of one kernel in one type. It returns the words that complete "The kernel ...", or nothing if the
// kernel agrees with its plain form. It switches kernels on and off meanwhile, so no other thread may compute.
// It throws if the kernel has left the device unusable.
std::string FaultOf(gpu::Kernel kernel, at::Device device, at::ScalarType type);

// The same for each kernel, in fp32 and in `precision`. It returns those that failed.
std::map<gpu::Kernel, std::string> CheckKernels(at::Device device, at::ScalarType precision);

}  // namespace dalle2
