#include "dalle2/diffusion/continuous.h"

#include <cmath>
#include <numbers>

namespace dalle2 {
namespace {

at::Tensor LogSnr(ContinuousConfig::Schedule schedule, const at::Tensor& time) {
  if (schedule == ContinuousConfig::linear) return -(1e-4 + 10 * time.square()).expm1().log();
  return -(((time + 0.008) / 1.008 * std::numbers::pi * 0.5).cos().pow(-2) - 1).clamp_min(1e-5).log();
}

struct Stride {
  NoiseLevel from;
  NoiseLevel to;
  // To `to`, with noise of this index. It updates `x0`.
  std::function<at::Tensor(const at::Tensor& x, at::Tensor& x0, int64_t index)> take;
};

// Takes the steps, and holds the known part as RePaint does (Lugmayr et al., 2022).
at::Tensor Walk(int steps, const std::function<Stride(int)>& stride_of, at::Tensor x, const NoiseSource& noise,
                const KnownPart& known) {
  at::Tensor x0 = at::zeros_like(x);
  for (int step = 0; step < steps; ++step) {
    const auto [from, to, take] = stride_of(step);
    const int repeats = step + 1 < steps ? known.repeats : 1;
    for (int repeat = 0; repeat < repeats; ++repeat) {
      const int64_t index = step + int64_t{repeat} * steps;
      if (known.mask.defined()) x = at::where(known.mask, from.AddNoise(known.values, noise("known", index)), x);
      x = take(x, x0, index);
      if (repeat + 1 == repeats) break;
      const at::Tensor ratio = from.signal / to.signal;
      x = ratio * x + (from.noise.square() - (ratio * to.noise).square()).clamp_min(0).sqrt() * noise("back", index);
    }
  }
  x = x.clamp(-1, 1);
  return known.mask.defined() ? at::where(known.mask, known.values, x) : x;
}

at::Tensor ForEach(double value, const at::Tensor& x) { return at::full({x.size(0)}, value, x.options()); }

}  // namespace

NoiseLevel NoiseLevel::AtTime(const ContinuousConfig& config, const at::Tensor& time) {
  const at::Tensor log_snr = LogSnr(config.noise_schedule(), time).view({-1, 1, 1, 1});
  const at::Tensor alpha = log_snr.sigmoid().sqrt();
  const at::Tensor sigma = (-log_snr).sigmoid().sqrt();
  const at::Tensor one = at::ones_like(alpha);
  const at::Tensor zero = at::zeros_like(alpha);
  const at::Tensor snr = log_snr.exp();
  // That of an error in x_0. The others are worth as much.
  const at::Tensor weight = config.min_snr_loss_weight() ? snr.clamp_max(config.min_snr_gamma()) : snr;
  if (config.pred_objective() == DiffusionConfig::x_start)
    return {alpha, sigma, one, log_snr, one, zero, weight, zero, one, one};
  if (config.pred_objective() == DiffusionConfig::v)
    return {alpha, sigma, one, log_snr, -sigma, alpha, weight / (snr + 1), alpha, -sigma, one};
  return {alpha, sigma, one, log_snr, zero, one, weight / snr, one, -sigma, alpha.clamp_min(1e-8)};
}

// Karras et al., table 1. With these targets the error needs no weight.
NoiseLevel NoiseLevel::AtSigma(const ElucidatedConfig& config, const at::Tensor& sigma) {
  const at::Tensor s = sigma.view({-1, 1, 1, 1});
  const double data = config.sigma_data();
  const at::Tensor input = (s.square() + data * data).rsqrt();
  const at::Tensor one = at::ones_like(s);
  return {.signal = one,
          .noise = s,
          .input = input,
          .condition = s.clamp_min(1e-20).log() / 4,
          .target_of_x0 = s * input / data,
          .target_of_noise = -data * input,
          .weight = one,
          .skip = (data * input).square(),
          .out = s * data * input,
          .divisor = one};
}

// Kingma et al., equation 33.
at::Tensor SampleAncestrally(const ContinuousConfig& config, int steps, const Estimator& estimate, at::Tensor x,
                             const NoiseSource& noise, const KnownPart& known) {
  const auto level = [&](int step) {
    return NoiseLevel::AtTime(config, ForEach(1 - static_cast<double>(step) / steps, x));
  };
  const auto stride_of = [&](int step) {
    const NoiseLevel from = level(step);
    const NoiseLevel to = level(step + 1);
    return Stride{from, to, [&, from, to, step](const at::Tensor& noisy, at::Tensor& x0, int64_t index) {
                    x0 = estimate(noisy, from, x0);
                    const at::Tensor c = -(from.condition - to.condition).expm1();
                    const at::Tensor mean = to.signal * (noisy * (1 - c) / from.signal + c * x0);
                    return step + 1 == steps ? mean : mean + to.noise * c.sqrt() * noise("step", index);
                  }};
  };
  return Walk(steps, stride_of, x, noise, known);
}

// Karras et al., algorithm 2.
at::Tensor SampleByHeun(const ElucidatedConfig& config, int steps, const Estimator& estimate, at::Tensor x,
                        const NoiseSource& noise, const KnownPart& known) {
  const auto sigma_of = [&](int step) {
    const auto root = [&](double sigma) { return std::pow(sigma, 1 / config.rho()); };
    return step == steps ? 0
                         : std::pow(std::lerp(root(config.sigma_max()), root(config.sigma_min()), step / (steps - 1.0)),
                                    config.rho());
  };
  const auto level = [&](double sigma) { return NoiseLevel::AtSigma(config, ForEach(sigma, x)); };
  const auto stride_of = [&](int step) {
    const double sigma = sigma_of(step);
    const double next = sigma_of(step + 1);
    const bool churns = sigma >= config.s_tmin() && sigma <= config.s_tmax();
    const double raised = sigma * (churns ? std::min(1 + config.s_churn() / steps, std::numbers::sqrt2) : 1);
    return Stride{level(sigma), level(next),
                  [&, sigma, next, raised](const at::Tensor& before, at::Tensor& x0, int64_t index) {
                    const at::Tensor noisy =
                        before + std::sqrt(raised * raised - sigma * sigma) * config.s_noise() * noise("step", index);
                    x0 = estimate(noisy, level(raised), x0);
                    const at::Tensor slope = (noisy - x0) / raised;
                    at::Tensor guess = noisy + (next - raised) * slope;
                    if (next == 0) return guess;
                    x0 = estimate(guess, level(next), x0);
                    return noisy + (next - raised) / 2 * (slope + (guess - x0) / next);
                  }};
  };
  return Walk(steps, stride_of, x * config.sigma_max(), noise, known);
}

}  // namespace dalle2
