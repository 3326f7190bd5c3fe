// Which fused kernels a job uses. All ranks must use the same ones, or their replicas would drift apart.
#pragma once

#include <string>
#include <vector>

#include "dalle2/base/torch.h"
#include "dalle2/config/config.pb.h"
#include "dalle2/distributed/comm/communicator.h"

namespace dalle2 {

// Follows train.kernels for the rest of this process. A kernel that fails its check on any rank is switched off on all.
// It returns a warning for each such kernel, the same on all ranks.
std::vector<std::string> ChooseKernels(Communicator& group, TrainConfig::Kernels wanted, at::Device device,
                                       at::ScalarType precision);

}  // namespace dalle2
