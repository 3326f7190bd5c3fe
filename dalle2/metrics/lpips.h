// LPIPS 0.1 (Zhang et al., 2018). The network has torchvision's names, and the channels' weights are
// linN.model.1.weight.
#pragma once

#include <functional>
#include <map>
#include <string>
#include <vector>

#include "dalle2/config/watching.pb.h"
#include "dalle2/nn/module.h"

namespace dalle2 {

class Lpips : public Module {
 public:
  explicit Lpips(EvaluateConfig::Lpips::Net net);

  // A smaller image vanishes in the network's poolings.
  static int64_t LeastSide(EvaluateConfig::Lpips::Net net);

  // [batch], for RGB images in [0, 1].
  at::Tensor Distance(const at::Tensor& a, const at::Tensor& b) const;

 private:
  using Step = std::function<at::Tensor(const at::Tensor&)>;

  // With its ReLU.
  Step Convolution(const std::string& name, int64_t in, int64_t out, int64_t kernel, int64_t stride, int64_t padding);
  // Each of these appends to the network.
  void AddConvolution(int index, int64_t out, int64_t kernel = 3, int64_t stride = 1, int64_t padding = 1);
  void AddFire(int index, int64_t squeezed);
  void AddPool(int64_t kernel, bool ceil_mode = false);
  void Compare();

  int64_t channels_ = 3;
  std::vector<Step> steps_;
  std::map<size_t, const at::Tensor*> compared_;  // A step, and the weights of its channels.
};

}  // namespace dalle2
