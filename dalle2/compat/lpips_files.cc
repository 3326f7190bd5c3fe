#include "dalle2/compat/lpips_files.h"

#include <array>

#include "dalle2/assets/assets.h"
#include "dalle2/compat/weights_file.h"

namespace dalle2 {

TensorMap LpipsChannelWeights(EvaluateConfig::Lpips::Net net) {
  const std::array files = {LpipsOfAlex(), LpipsOfVgg(), LpipsOfSqueeze()};
  const TorchFile file = TorchFile::OpenUnzipped(files.at(net)).value();
  return WeightsIn(file, file.root()).value();
}

}  // namespace dalle2
