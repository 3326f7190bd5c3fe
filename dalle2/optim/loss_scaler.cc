#include "dalle2/optim/loss_scaler.h"

namespace dalle2 {

LossScaler::LossScaler(bool enabled, at::Device device)
    : enabled_(enabled),
      one_(at::ones({}, device)),
      scale_(one_ * 65536),
      good_steps_(at::zeros({}, device)),
      skipped_in_a_row_(at::zeros({}, device)) {}

void LossScaler::Update(const at::Tensor& skipped) {
  skipped_in_a_row_.add_(1).mul_(skipped);
  if (!enabled_) return;
  constexpr int kStepsBeforeGrowth = 2000;
  const at::Tensor grows = good_steps_.add_(1).mul_(1 - skipped) >= kStepsBeforeGrowth;
  scale_.mul_(1 + grows - skipped / 2).clamp_(1, 0x1p32);
  good_steps_.mul_(~grows);
}

TensorMap LossScaler::State() const {
  return {{"loss_scale", scale_}, {"good_steps", good_steps_}, {"skipped_in_a_row", skipped_in_a_row_}};
}

}  // namespace dalle2
