#include "dalle2/kernels/gpu/device/kernels.h"

#define DALLE2_DEFINE_KERNEL(Kernel)                                                \
  extern "C" __global__ void __launch_bounds__(dalle2::gpu::Kernel::kMaxThreads, 1) \
      dalle2_##Kernel(const __grid_constant__ dalle2::gpu::Kernel arguments) {      \
    dalle2::gpu::Run(arguments, dalle2::gpu::Thread());                             \
  }
DALLE2_FOR_EACH_KERNEL(DALLE2_DEFINE_KERNEL)
