#include "dalle2/diffusion/continuous.h"

#include <numbers>

namespace dalle2 {
namespace {

at::Tensor LogSnr(ContinuousConfig::Schedule schedule, const at::Tensor& time) {
  if (schedule == ContinuousConfig::linear) return -(1e-4 + 10 * time.square()).expm1().log();
  return -(((time + 0.008) / 1.008 * std::numbers::pi * 0.5).cos().pow(-2) - 1).clamp_min(1e-5).log();
}

}  // namespace

NoiseLevel LevelAtTime(const ContinuousConfig& config, const at::Tensor& time) {
  const at::Tensor log_snr = LogSnr(config.noise_schedule(), time).view({-1, 1, 1, 1});
  return {.parameterization = ParameterizationOf(config.pred_objective()),
          .alpha = log_snr.sigmoid().sqrt(),
          .sigma = (-log_snr).sigmoid().sqrt(),
          .condition = log_snr.flatten()};
}

NoiseLevel LevelAtSigma(const ElucidatedConfig& config, const at::Tensor& sigma) {
  return {.parameterization = Parameterization::kEdm,
          .alpha = at::ones_like(sigma).view({-1, 1, 1, 1}),
          .sigma = sigma.view({-1, 1, 1, 1}),
          .condition = sigma.clamp_min(1e-20).log() / 4,
          .sigma_data = config.sigma_data()};
}

at::Tensor LossWeight(const ContinuousConfig& config, const NoiseLevel& level) {
  const at::Tensor snr = level.condition.exp();
  // The loss weight for x0-prediction (Hang et al., 2023). The noise and v weights below are equivalent.
  at::Tensor weight = config.min_snr_loss_weight() ? snr.clamp_max(config.min_snr_gamma()) : snr;
  if (level.parameterization == Parameterization::kX0) return weight;
  return weight / (level.parameterization == Parameterization::kV ? snr + 1 : snr);
}

}  // namespace dalle2
