#include "dalle2/optim/ema.h"

#include <cmath>

namespace dalle2 {

Ema::Ema(EmaConfig config, Tensors weights) : config_(std::move(config)), weights_(std::move(weights)) {
  for (const at::Tensor& buffer : weights_) averages_.push_back(buffer.clone());
}

void Ema::Update(int64_t step, const at::Tensor& skipped) {
  if ((step - 1) % config_.update_every() != 0) return;
  const auto age = static_cast<double>(std::max<int64_t>(step - 1 - config_.update_after_step(), 0));
  const double decay = std::min(1 - std::pow(1 + age / config_.inv_gamma(), -config_.power()), config_.beta());
  const at::Tensor share = (1 - skipped) * (1 - decay);
  for (size_t i = 0; i < averages_.size(); ++i) averages_[i].lerp_(weights_[i], share);
}

}  // namespace dalle2
