#include "dalle2/diffusion/loss.h"

#include <cmath>
#include <numbers>

namespace dalle2 {
namespace {

using Gaussian = DiffusionProcess::Gaussian;

at::Tensor MeanPerSample(const at::Tensor& x) { return x.flatten(1).mean(1); }

at::Tensor KlDivergence(const Gaussian& p, const Gaussian& q) {
  const at::Tensor log_ratio = p.log_variance - q.log_variance;
  return 0.5 * (log_ratio.exp() - log_ratio - 1 + (p.mean - q.mean).square() * (-q.log_variance).exp());
}

// The tanh approximation. It is 0 or 1 long before the bound, which keeps the cube finite.
at::Tensor NormalCdf(const at::Tensor& unbounded) {
  const at::Tensor z = unbounded.clamp(-100, 100);
  return 0.5 * (1 + (std::sqrt(2 / std::numbers::pi) * (z + 0.044715 * z.pow(3))).tanh());
}

// Of the 8-bit value that holds x. The two outer values take the tails (Ho et al., 2020, equation 13).
at::Tensor PixelLogLikelihood(const at::Tensor& x, const Gaussian& p) {
  const at::Tensor inverse_deviation = (-0.5 * p.log_variance).exp();
  const at::Tensor upper = NormalCdf(inverse_deviation * (x - p.mean + 1.0 / 255));
  const at::Tensor lower = NormalCdf(inverse_deviation * (x - p.mean - 1.0 / 255));
  return at::where(x < -0.999, upper, at::where(x > 0.999, 1 - lower, upper - lower)).clamp_min(1e-12).log();
}

// In bits for each dimension. It trains the variance only (Nichol and Dhariwal, 2021, section 3.1).
at::Tensor VariationalBound(const DiffusionProcess& process, const at::Tensor& output,
                            const DiffusionExample& example) {
  const auto& [x0, t, noise, noisy] = example;
  const Gaussian model = process.Reverse(output, process.Level(t, noisy).EstimateX0(noisy, output.detach()), noisy, t);
  const at::Tensor kl = MeanPerSample(KlDivergence(process.Posterior(x0, noisy, t), model));
  return at::where(t == 0, -MeanPerSample(PixelLogLikelihood(x0, model)), kl) / std::numbers::ln2;
}

}  // namespace

at::Tensor MeanError(DiffusionConfig::Loss type, const at::Tensor& prediction, const at::Tensor& target) {
  if (type == DiffusionConfig::l1) return MeanPerSample((prediction - target).abs());
  if (type == DiffusionConfig::huber) return MeanPerSample(at::smooth_l1_loss(prediction, target, at::Reduction::None));
  return MeanPerSample((prediction - target).square());
}

at::Tensor DiffusionLoss(const DiffusionProcess& process, const at::Tensor& output, const DiffusionExample& example) {
  const DiffusionConfig& config = process.config();
  const at::Tensor target = process.Level(example.t, example.x0).Target(example.x0, example.noise);
  const at::Tensor error = MeanError(config.loss_type(), process.Prediction(output), target);
  at::Tensor loss = error * process.LossWeight(example.t);
  if (config.learned_variance()) loss = loss + config.vb_loss_weight() * VariationalBound(process, output, example);
  return loss;
}

}  // namespace dalle2
