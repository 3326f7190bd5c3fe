// The operators whose results LibTorch cannot infer in C++, or that allocate more than their results on CUDA. Each
// allocates what its CUDA kernel does, and computes nothing.
#pragma once

#include "dalle2/base/torch.h"
#include "torch/library.h"

namespace dalle2 {

// Registers them for a device's back end, and for its autograd key.
void AddCudaOperators(torch::Library& backend, torch::Library& autograd);

}  // namespace dalle2
