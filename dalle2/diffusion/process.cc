#include "dalle2/diffusion/process.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "dalle2/base/status.h"

namespace dalle2 {
namespace {

constexpr double kLargestBeta = 0.999;

double Beta(DiffusionConfig::Schedule schedule, double t, double steps) {
  // Ho et al.'s range for 1,000 steps, stretched to `steps`.
  const double first = 0.1 / steps;
  const double last = 20 / steps;
  const double progress = t / (steps - 1);
  switch (schedule) {
    case DiffusionConfig::linear:
      return std::lerp(first, last, progress);
    case DiffusionConfig::quadratic:
      return std::pow(std::lerp(std::sqrt(first), std::sqrt(last), progress), 2);
    case DiffusionConfig::sigmoid:
      return std::lerp(first, last, 1 / (1 + std::exp(6 - 12 * progress)));
    case DiffusionConfig::jsd:
      return 1 / (steps - t);
    default: {  // Nichol and Dhariwal (2021), equation 17.
      const auto f = [steps](double u) {
        return std::pow(std::cos((u / steps + 0.008) / 1.008 * std::numbers::pi / 2), 2);
      };
      return std::min(1 - f(t + 1) / f(t), kLargestBeta);
    }
  }
}

}  // namespace

absl::StatusOr<DiffusionProcess> DiffusionProcess::Create(const DiffusionConfig& config, at::Device device) {
  std::vector<double> betas(config.timesteps());
  for (int t = 0; t < config.timesteps(); ++t) betas[t] = Beta(config.beta_schedule(), t, config.timesteps());
  if (config.beta_schedule() != DiffusionConfig::jsd && betas.back() >= 1) {
    return BadInput("timesteps is ", config.timesteps(), ", and the ",
                    DiffusionConfig::Schedule_Name(config.beta_schedule()),
                    " schedule needs more than 20. Raise it, or choose the cosine schedule.");
  }
  return DiffusionProcess(config, betas, device);
}

DiffusionProcess::DiffusionProcess(DiffusionConfig config, const std::vector<double>& betas, at::Device device)
    : config_(std::move(config)) {
  const at::Tensor host = at::empty({kTables, std::ssize(betas)}, at::kDouble);
  auto table = host.accessor<double, 2>();
  for (int64_t t = 0; t < std::ssize(betas); ++t) {
    const double beta = betas[t];
    const double before = t == 0 ? 1 : alpha_bar_.back();
    const double now = alpha_bar_.emplace_back(before * (1 - beta));
    // The jsd schedule ends with no signal at all, and x_0 could not be estimated from the noise.
    const double some_signal = before * (1 - std::min(beta, kLargestBeta));
    table[kSignal][t] = std::sqrt(now);
    table[kNoise][t] = std::sqrt(1 - now);
    table[kInverseSignal][t] = std::sqrt(1 / some_signal);
    table[kNoiseOverSignal][t] = std::sqrt(1 / some_signal - 1);
    // Ho et al., equation 7. The variance is 0 at t = 0.
    table[kPosteriorOfStart][t] = beta * std::sqrt(before) / (1 - now);
    table[kPosteriorOfNoisy][t] = (1 - before) * std::sqrt(1 - beta) / (1 - now);
    table[kPosteriorLogVariance][t] = std::log(std::max(beta * (1 - before) / (1 - now), 1e-20));
    table[kLogBeta][t] = std::log(beta);
    table[kLossWeight][t] = std::pow(config_.p2_loss_weight_k() + now / (1 - now), -config_.p2_loss_weight_gamma());
  }
  tables_ = ToDevice(host.to(at::kFloat), device);
}

at::Tensor DiffusionProcess::At(Table table, const at::Tensor& t, const at::Tensor& like) const {
  return PerSample(tables_[table].index_select(0, t), like);
}

NoiseLevel DiffusionProcess::Level(const at::Tensor& t, const at::Tensor& like) const {
  NoiseLevel level = {ParameterizationOf(config_.prediction()), At(kSignal, t, like), At(kNoise, t, like), t};
  if (level.parameterization == Parameterization::kNoise) {
    level.inverse_alpha = At(kInverseSignal, t, like);
    level.sigma_over_alpha = At(kNoiseOverSignal, t, like);
  }
  return level;
}

at::Tensor DiffusionProcess::Prediction(const at::Tensor& output) const {
  return (config_.learned_variance() ? output.slice(1, 0, output.size(1) / 2) : output).to(at::kFloat);
}

DiffusionProcess::Gaussian DiffusionProcess::Posterior(const at::Tensor& x0, const at::Tensor& noisy,
                                                       const at::Tensor& t) const {
  return {At(kPosteriorOfStart, t, x0) * x0 + At(kPosteriorOfNoisy, t, x0) * noisy, At(kPosteriorLogVariance, t, x0)};
}

DiffusionProcess::Gaussian DiffusionProcess::Reverse(const at::Tensor& output, const at::Tensor& x0,
                                                     const at::Tensor& noisy, const at::Tensor& t) const {
  Gaussian reverse = Posterior(x0, noisy, t);
  if (!config_.learned_variance()) return reverse;
  // Nichol and Dhariwal (2021), equation 15. The bounds keep exp(log_variance) and its inverse finite in fp32.
  at::Tensor weight = (output.slice(1, output.size(1) / 2).to(at::kFloat) + 1) / 2;
  if (config_.learned_variance_constrain_frac()) weight = weight.sigmoid();
  reverse.log_variance = (weight * At(kLogBeta, t, x0) + (1 - weight) * reverse.log_variance).clamp(-70, 30);
  return reverse;
}

at::Tensor DiffusionProcess::LossWeight(const at::Tensor& t) const { return At(kLossWeight, t, t); }

}  // namespace dalle2
