#include "dalle2/optim/ema.h"

#include <cmath>

namespace dalle2 {

double EmaDecay(const EmaConfig& config, int64_t step) {
  const auto age = static_cast<double>(std::max<int64_t>(step - 1 - config.update_after_step(), 0));
  return std::min(1 - std::pow(1 + age / config.inv_gamma(), -config.power()), config.beta());
}

void UpdateEma(const EmaConfig& config, int64_t step, const at::Tensor& skipped, const at::Tensor& weights,
               const at::Tensor& average) {
  const at::Tensor share = (1 - skipped) * (1 - EmaDecay(config, step));
  // lerp_ rounds in two ways, by where a thread's range ends, and that depends on how the shards are cut.
  average.mul_(1 - share).add_(weights * share);
}

}  // namespace dalle2
