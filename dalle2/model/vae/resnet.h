// The residual block of VQGAN, which Stable Diffusion's autoencoder has too.
#pragma once

#include <string>

#include "dalle2/nn/layers.h"

namespace dalle2 {

class VaeResnet : public Module {
 public:
  static constexpr double kEpsilon = 1e-6;  // Of all group norms of these autoencoders.

  VaeResnet(int64_t in, int64_t out, int64_t groups, const std::string& shortcut_name)
      : norm1_(Add<GroupNorm>("norm1", groups, in, kEpsilon)),
        conv1_(Add<Conv2d>("conv1", in, out, ConvOptions{.kernel = 3})),
        norm2_(Add<GroupNorm>("norm2", groups, out, kEpsilon)),
        conv2_(Add<Conv2d>("conv2", out, out, ConvOptions{.kernel = 3})),
        shortcut_(in == out ? nullptr : Add<Conv2d>(shortcut_name, in, out)) {}

  at::Tensor Forward(const at::Tensor& x) const {
    const at::Tensor h = conv1_->Forward(norm1_->ForwardSilu(x));
    return conv2_->Forward(norm2_->ForwardSilu(h)) + (shortcut_ == nullptr ? x : shortcut_->Forward(x));
  }

 private:
  const GroupNorm* norm1_;
  const Conv2d* conv1_;
  const GroupNorm* norm2_;
  const Conv2d* conv2_;
  const Conv2d* shortcut_;
};

}  // namespace dalle2
