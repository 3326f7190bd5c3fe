// A PrivateUse1 device in host memory. Like CUDA it refuses to mix its tensors with the host's, and it counts what
// would make the host wait for a GPU. It shows nothing about streams, NCCL or speed.
#pragma once

#include "dalle2/base/torch.h"

namespace dalle2 {

at::Device MockAccelerator();

// So far: copies to the host, blocking copies from it, and operators whose result the host must read.
int64_t MockAcceleratorStalls();

}  // namespace dalle2
