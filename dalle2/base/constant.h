#pragma once

#include "dalle2/base/torch.h"

namespace dalle2 {

// A table that is made on the host, and moves to the device when it is first used there.
class Constant {
 public:
  Constant() = default;
  explicit Constant(at::Tensor host) : value_(std::move(host)) {}

  const at::Tensor& On(at::Device device) const {
    if (value_.device() != device) value_ = ToDevice(value_.cpu(), device);
    return value_;
  }

 private:
  mutable at::Tensor value_;
};

}  // namespace dalle2
