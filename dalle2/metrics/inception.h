// The Inception-v3 that FID was defined on: TensorFlow's graph of 2015, under torch-fidelity's names.
#pragma once

#include <array>
#include <functional>
#include <map>
#include <set>
#include <string>
#include <vector>

#include "dalle2/nn/module.h"

namespace dalle2 {

class Inception : public Module {
 public:
  // Its layers are named by their widths. The last has the logits, without their bias.
  static constexpr std::array kPooled = {64, 192, 768, 2048};
  static constexpr int kLogits = 1008;

  Inception();

  // Of RGB images in [0, 1], of any size, up to the deepest of `layers`.
  std::map<int, at::Tensor> Features(const at::Tensor& pictures, const std::set<int>& layers) const;

 private:
  using Step = std::function<at::Tensor(const at::Tensor&)>;
  struct Filter {
    int64_t out;
    int64_t height = 1;
    int64_t width = height;
    int64_t stride = 1;
    bool padded = stride == 1;
  };

  Step Unit(const std::string& name, int64_t in, const Filter& filter);
  // Units in a row: NAME if there is one, and else NAME_1, NAME_2 and so on.
  Step Branch(const std::string& name, int64_t in, const std::vector<Filter>& filters);
  // Those that work on maps of 35, 17 and 8 pixels.
  Step Fine(const std::string& name, int64_t in, int64_t pooled);
  Step Middle(const std::string& name, int64_t inner);
  Step Coarse(const std::string& name, int64_t in, const Step& pool);

  std::vector<Step> stages_;  // One for each of kPooled.
  const at::Tensor* classes_;
};

}  // namespace dalle2
