// How a job's tensors get their memory on the host.
#pragma once

#include "dalle2/config/config.pb.h"

namespace dalle2 {

void SetUpHostMemory(const ParallelConfig& parallel);

}  // namespace dalle2
