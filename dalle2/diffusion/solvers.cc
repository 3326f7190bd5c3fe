#include "dalle2/diffusion/solvers.h"

#include <algorithm>
#include <cmath>
#include <numbers>

namespace dalle2 {
namespace {

double LogSnr(const Scales& scales) { return 2 * std::log(std::max(scales.alpha, 1e-15) / scales.sigma); }

// The step moves towards `x0`, and keeps the noise that `noise_x0` implies.
at::Tensor DdimUpdate(double eta, const SolverStep& step, const at::Tensor& x0, const at::Tensor& noise_x0) {
  const Scales& now = step.now.ddim_scales;
  const Scales& next = step.next.ddim_scales;
  if (next.sigma == 0) return x0;
  const double snr_ratio = std::pow(now.alpha * next.sigma / (next.alpha * now.sigma), 2);
  const double fresh = eta * next.sigma * std::sqrt(std::max(1 - snr_ratio, 0.0));
  const double kept = std::sqrt(std::max(next.sigma * next.sigma - fresh * fresh, 0.0));
  const at::Tensor implied_noise = (step.x - step.now.scales.alpha * noise_x0) / step.now.scales.sigma;
  const at::Tensor mean = next.alpha * x0 + kept * implied_noise;
  return fresh == 0 || step.next.noiseless ? mean : mean + fresh * step.noise();
}

}  // namespace

at::Tensor Ddpm(const DiffusionProcess& process, const SolverStep& step) {
  const Estimate estimate = step.denoise(step.x, step.now.time);
  const at::Tensor t =
      at::full({step.x.size(0)}, static_cast<int64_t>(step.now.time), step.x.options().dtype(at::kLong));
  const auto [mean, log_variance] = process.Reverse(estimate.output, estimate.x0, step.x, t);
  return step.next.noiseless ? mean : mean + (0.5 * log_variance).exp() * step.noise();
}

at::Tensor Ancestral(const SolverStep& step) {
  const at::Tensor x0 = step.denoise(step.x, step.now.time).x0;
  const NoiseLevel now = step.level(step.now.time);
  const NoiseLevel next = step.level(step.next.time);
  const at::Tensor c = -PerSample(now.condition - next.condition, x0).expm1();
  const at::Tensor mean = next.alpha * (step.x * (1 - c) / now.alpha + c * x0);
  return step.next.noiseless ? mean : mean + next.sigma * c.sqrt() * step.noise();
}

at::Tensor Ddim(double eta, const SolverStep& step) {
  const at::Tensor x0 = step.denoise(step.x, step.now.time).x0;
  return DdimUpdate(eta, step, x0, x0);
}

at::Tensor DdimWithUnclippedNoise(double eta, const SolverStep& step) {
  const Estimate estimate = step.denoise(step.x, step.now.time);
  return DdimUpdate(eta, step, estimate.x0, estimate.unclipped_x0);
}

at::Tensor DpmSolver(const SolverStep& step) {
  const at::Tensor x0 = step.denoise(step.x, step.now.time).x0;
  // The first step has no earlier estimate, and the last is infinitely long in log-SNR.
  if (step.before == nullptr || step.next.scales.sigma == 0) return DdimUpdate(0, step, x0, x0);
  const double last_length = LogSnr(step.now.scales) - LogSnr(step.before->scales);
  const double length = LogSnr(step.next.scales) - LogSnr(step.now.scales);
  const at::Tensor corrected = x0 + (x0 - step.before_x0) * (length / (2 * last_length));
  return DdimUpdate(0, step, corrected, corrected);
}

at::Tensor Heun(const ElucidatedConfig& config, int steps, const SolverStep& step) {
  const double sigma = step.now.time;
  const double next = step.next.time;
  const bool churns = sigma >= config.s_tmin() && sigma <= config.s_tmax();
  const double raised = sigma * (churns ? std::min(1 + config.s_churn() / steps, std::numbers::sqrt2) : 1);
  const at::Tensor x = step.x + std::sqrt(raised * raised - sigma * sigma) * config.s_noise() * step.noise();
  const at::Tensor slope = (x - step.denoise(x, raised).x0) / raised;
  at::Tensor euler = x + (next - raised) * slope;
  if (next == 0) return euler;
  const at::Tensor next_slope = (euler - step.denoise(euler, next).x0) / next;
  return x + (next - raised) / 2 * (slope + next_slope);
}

}  // namespace dalle2
