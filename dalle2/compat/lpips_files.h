#pragma once

#include "dalle2/base/torch.h"
#include "dalle2/config/watching.pb.h"

namespace dalle2 {

// The channels' weights that LPIPS 0.1 was published with.
TensorMap LpipsChannelWeights(EvaluateConfig::Lpips::Net net);

}  // namespace dalle2
