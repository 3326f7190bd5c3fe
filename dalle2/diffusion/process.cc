#include "dalle2/diffusion/process.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "dalle2/base/status.h"

namespace dalle2 {
namespace {

constexpr double kLargestBeta = 0.999;

double Beta(const DiffusionConfig& config, double t) {
  const double steps = config.timesteps();
  // The default is Ho et al.'s range for 1,000 steps, stretched to `steps`.
  const double first = config.has_beta_start() ? config.beta_start() : 0.1 / steps;
  const double last = config.has_beta_end() ? config.beta_end() : 20 / steps;
  const double progress = t / (steps - 1);
  switch (config.beta_schedule()) {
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

absl::Status CheckFlow(const DiffusionConfig& config) {
  if (config.learned_variance()) return BadInput("learned_variance is not for flow matching. Leave it out.");
  if (config.beta_schedule() == DiffusionConfig::cosine && !config.has_beta_start() && !config.has_beta_end())
    return absl::OkStatus();
  return BadInput(
      "beta_schedule, beta_start and beta_end are not for flow matching, whose noise follows flow_shift. Leave them "
      "out.");
}

absl::Status CheckBetas(const DiffusionConfig& config) {
  if (config.flow_shift() != 1)
    return BadInput("flow_shift is for flow matching. Set prediction=flow, or leave it out.");
  const DiffusionConfig::Schedule schedule = config.beta_schedule();
  const bool has_ends = schedule != DiffusionConfig::cosine && schedule != DiffusionConfig::jsd;
  if (!has_ends && (config.has_beta_start() || config.has_beta_end())) {
    return BadInput("beta_start and beta_end are not for the ", DiffusionConfig::Schedule_Name(schedule),
                    " schedule. Set beta_schedule=linear, or leave them out.");
  }
  if (schedule == DiffusionConfig::jsd || Betas(config).back() < 1) return absl::OkStatus();
  return BadInput("timesteps is ", config.timesteps(), ", and the ", DiffusionConfig::Schedule_Name(schedule),
                  " schedule needs more than 20. Raise it, or choose the cosine schedule.");
}

// The weight of the output's error that gives the error of x_0 the weight min(snr, gamma) (Hang et al., 2023).
double MinSnrWeight(const DiffusionConfig& config, const Scales& scales) {
  const double signal = scales.alpha * scales.alpha;
  const double noise = scales.sigma * scales.sigma;
  const double snr = signal / noise;
  const double of_x0 = std::min(snr, config.min_snr_gamma());
  if (config.prediction() == DiffusionConfig::x_start) return of_x0;
  if (config.prediction() == DiffusionConfig::noise) return snr == 0 ? 1 : of_x0 / snr;
  // An error of v, or of the flow, is sigma times as large in x_0.
  return of_x0 * noise;
}

}  // namespace

std::vector<double> Betas(const DiffusionConfig& config) {
  std::vector<double> betas(config.timesteps());
  for (int t = 0; t < config.timesteps(); ++t) betas[t] = Beta(config, t);
  return betas;
}

absl::StatusOr<DiffusionProcess> DiffusionProcess::Create(DiffusionConfig config, at::Device device) {
  const bool is_flow = config.prediction() == DiffusionConfig::flow;
  if (is_flow && !config.has_learned_variance()) config.set_learned_variance(false);
  RETURN_IF_ERROR(is_flow ? CheckFlow(config) : CheckBetas(config));
  return DiffusionProcess(std::move(config), device);
}

DiffusionProcess::DiffusionProcess(DiffusionConfig config, at::Device device) : config_(std::move(config)) {
  const at::Tensor host = at::zeros({kTables, config_.timesteps()}, at::kDouble);
  if (config_.prediction() == DiffusionConfig::flow) {
    TabulateFlow(host);
  } else {
    TabulateBetas(host);
  }
  auto table = host.accessor<double, 2>();
  for (int t = 0; t < config_.timesteps(); ++t) {
    const double snr = alpha_bar_[t] / (1 - alpha_bar_[t]);
    table[kLossWeight][t] = std::pow(config_.p2_loss_weight_k() + snr, -config_.p2_loss_weight_gamma());
    if (config_.has_min_snr_gamma()) table[kLossWeight][t] *= MinSnrWeight(config_, scales_[t]);
  }
  tables_ = ToDevice(host.to(at::kFloat), device);
}

void DiffusionProcess::TabulateBetas(const at::Tensor& host) {
  const std::vector<double> betas = Betas(config_);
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
    scales_.push_back({table[kSignal][t], table[kNoise][t]});
  }
}

void DiffusionProcess::TabulateFlow(const at::Tensor& host) {
  auto table = host.accessor<double, 2>();
  for (int t = 0; t < config_.timesteps(); ++t) {
    const Scales before = t == 0 ? Scales() : scales_.back();
    const double sigma = std::min(FlowSigma((t + 1.0) / config_.timesteps(), config_.flow_shift()), 1.0);
    const double alpha = 1 - sigma;
    scales_.push_back({alpha, sigma});
    alpha_bar_.push_back(alpha * alpha / (alpha * alpha + sigma * sigma));
    table[kSignal][t] = alpha;
    table[kNoise][t] = sigma;
    // Kingma et al. (2021), equations 25 and 26. `old_noise` is the share of the noise that step t - 1 already had.
    const double old_noise = std::pow(alpha / before.alpha * before.sigma / sigma, 2);
    table[kPosteriorOfStart][t] = before.alpha * (1 - old_noise);
    table[kPosteriorOfNoisy][t] = alpha / before.alpha * std::pow(before.sigma / sigma, 2);
    table[kPosteriorLogVariance][t] = std::log(std::max(before.sigma * before.sigma * (1 - old_noise), 1e-20));
  }
}

at::Tensor DiffusionProcess::SampleTimesteps(const Rng& rng) const {
  const int64_t timesteps = config_.timesteps();
  if (!config_.has_logit_normal()) return rng.Integers(timesteps);
  return (SampleLogitNormal(config_.logit_normal(), rng) * timesteps).to(at::kLong).clamp_max(timesteps - 1);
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
