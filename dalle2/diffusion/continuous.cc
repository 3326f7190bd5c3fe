#include "dalle2/diffusion/continuous.h"

#include <numbers>

#include "dalle2/base/status.h"

namespace dalle2 {
namespace {

at::Tensor LogSnr(ContinuousConfig::Schedule schedule, const at::Tensor& time) {
  if (schedule == ContinuousConfig::linear) return -(1e-4 + 10 * time.square()).expm1().log();
  return -(((time + 0.008) / 1.008 * std::numbers::pi * 0.5).cos().pow(-2) - 1).clamp_min(1e-5).log();
}

NoiseLevel FlowLevel(const ContinuousConfig& config, const at::Tensor& time) {
  // The ends are left out, where the log of the signal-to-noise ratio is infinite.
  const at::Tensor sigma = FlowSigma(time, config.flow_shift()).clamp(1e-4, 1 - 1e-4).view({-1, 1, 1, 1});
  const at::Tensor alpha = 1 - sigma;
  return {Parameterization::kFlow, alpha, sigma, 2 * (alpha / sigma).log().flatten()};
}

}  // namespace

absl::Status CheckSchedule(const ContinuousConfig& config) {
  const bool is_flow = config.pred_objective() == DiffusionConfig::flow;
  if (is_flow && config.noise_schedule() != ContinuousConfig::cosine)
    return BadInput("noise_schedule is not for flow matching, whose noise follows flow_shift. Leave it out.");
  if (!is_flow && config.flow_shift() != 1)
    return BadInput("flow_shift is for flow matching. Set pred_objective=flow, or leave it out.");
  return absl::OkStatus();
}

at::Tensor SampleTimes(const ContinuousConfig& config, const Rng& rng) {
  return config.has_logit_normal() ? SampleLogitNormal(config.logit_normal(), rng) : rng.Uniform();
}

NoiseLevel LevelAtTime(const ContinuousConfig& config, const at::Tensor& time) {
  if (config.pred_objective() == DiffusionConfig::flow) return FlowLevel(config, time);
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
  // Plain flow matching weights all times alike.
  if (level.parameterization == Parameterization::kFlow)
    return config.min_snr_loss_weight() ? weight * level.sigma.flatten().square() : at::ones_like(snr);
  return weight / (level.parameterization == Parameterization::kV ? snr + 1 : snr);
}

}  // namespace dalle2
