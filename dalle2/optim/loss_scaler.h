// Dynamic loss scaling for fp16 (Micikevicius et al., 2018), with torch.amp.GradScaler's constants. It also counts the
// steps that were skipped in a row, in any precision. Its state stays on the device.
#pragma once

#include "dalle2/base/torch.h"

namespace dalle2 {

class LossScaler {
 public:
  LossScaler(bool enabled, at::Device device);

  // What to multiply the loss by: 1 unless enabled.
  const at::Tensor& scale() const { return enabled_ ? scale_ : one_; }
  const at::Tensor& skipped_in_a_row() const { return skipped_in_a_row_; }

  // `skipped` is 1 or 0.
  void Update(const at::Tensor& skipped);

  TensorMap State() const;

 private:
  bool enabled_;
  at::Tensor one_;
  at::Tensor scale_;
  at::Tensor good_steps_;  // Since the scale last changed.
  at::Tensor skipped_in_a_row_;
};

}  // namespace dalle2
