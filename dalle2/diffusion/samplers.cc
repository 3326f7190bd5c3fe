#include "dalle2/diffusion/samplers.h"

#include <algorithm>
#include <cmath>
#include <optional>

#include "dalle2/diffusion/continuous.h"
#include "dalle2/diffusion/solvers.h"

namespace dalle2 {
namespace {

constexpr int kDpmSolverSteps = 20;
constexpr int kDdimSteps = 50;

// In a list of timesteps, -1 is the data itself.

// DALLE2-pytorch's grids, in its own float32 rounding: evenly from `first` to `timesteps`, less the last.
std::vector<int64_t> DdimTimes(int64_t first, int64_t timesteps, int64_t count) {
  const at::Tensor grid = at::linspace(first, timesteps, count + 1).to(at::kLong);
  std::vector<int64_t> times(grid.data_ptr<int64_t>(), grid.data_ptr<int64_t>() + count);
  std::ranges::reverse(times);
  times.erase(std::ranges::unique(times).begin(), times.end());
  return times;
}

// Evenly from the last timestep to the data.
std::vector<int64_t> EvenTimes(int64_t timesteps, int64_t steps) {
  steps = std::min(steps, timesteps);
  std::vector<int64_t> times;
  for (int64_t i = steps; i >= 0; --i) times.push_back(timesteps * i / steps - 1);
  return times;
}

Scales ScalesAt(const DiffusionProcess& process, int64_t t) { return t < 0 ? Scales() : process.scales(t); }

bool IsFlow(const DiffusionProcess& process) { return process.config().prediction() == DiffusionConfig::flow; }

Sampler DdpmSampler(const DiffusionProcess& process) {
  const int64_t timesteps = process.config().timesteps();
  return OnTimesteps(process, EvenTimes(timesteps, timesteps), std::bind_front(Ddpm, std::cref(process)));
}

template <typename AnySamplerConfig>
Sampler DpmSolverSampler(const AnySamplerConfig& config, const DiffusionProcess& process) {
  const int steps = config.has_steps() ? config.steps() : kDpmSolverSteps;
  return OnTimesteps(process, EvenTimes(process.config().timesteps(), steps), DpmSolver);
}

// With `previous_alphas` it reads each step's level one timestep early.
template <typename AnySamplerConfig>
Sampler DdimSampler(const AnySamplerConfig& config, const DiffusionProcess& process, const std::vector<int64_t>& times,
                    bool previous_alphas) {
  const auto solver = config.ddim_unclipped_noise() ? DdimWithUnclippedNoise : Ddim;
  Sampler sampler = OnTimesteps(process, times, std::bind_front(solver, config.ddim_eta()));
  if (!previous_alphas) return sampler;
  for (GridPoint& point : sampler.grid) point.ddim_scales = ScalesAt(process, static_cast<int64_t>(point.time) - 1);
  return sampler;
}

// DDIM for flow matching. DALLE2-pytorch's grids start below the last timestep, where a flow's signal is far from 0.
template <typename AnySamplerConfig>
Sampler EulerSampler(const AnySamplerConfig& config, const DiffusionProcess& process) {
  return DdimSampler(config, process, EvenTimes(process.config().timesteps(), config.steps()),
                     /*previous_alphas=*/false);
}

int ImagenSteps(const ImagenSamplerConfig& config, int of_original) {
  if (config.has_steps()) return config.steps();
  if (config.solver() == ImagenSamplerConfig::original) return of_original;
  return config.solver() == ImagenSamplerConfig::ddim ? kDdimSteps : kDpmSolverSteps;
}

// Completes a sampler that has its grid, its schedule and imagen-pytorch's own solver.
Sampler ForImagen(const ImagenSamplerConfig& config, Sampler sampler) {
  for (int64_t i = 0; GridPoint& point : sampler.grid) point.noise_index = i++;
  sampler.grid.back().noiseless = true;
  sampler.repeat_stride = std::ssize(sampler.grid) - 1;
  sampler.bound = ImageBound(config);
  sampler.clips_result = true;
  if (config.solver() == ImagenSamplerConfig::original) return sampler;
  // These two end at the data itself.
  sampler.grid.back().scales = sampler.grid.back().ddim_scales = {};
  sampler.solver = DpmSolver;
  if (config.solver() == ImagenSamplerConfig::ddim) sampler.solver = std::bind_front(Ddim, config.ddim_eta());
  return sampler;
}

}  // namespace

at::Tensor Threshold(const at::Tensor& x0, std::optional<double> percentile) {
  if (!percentile) return x0.clamp(-1, 1);
  // Saharia et al. (2022), section 2.3. at::quantile would make the host wait for the device.
  const at::Tensor sorted = std::get<0>(x0.flatten(1).abs().sort(1));
  const double rank = *percentile * static_cast<double>(sorted.size(1) - 1);
  const at::Tensor quantile =
      at::lerp(sorted.select(1, static_cast<int64_t>(std::floor(rank))),
               sorted.select(1, static_cast<int64_t>(std::ceil(rank))), rank - std::floor(rank));
  const at::Tensor limit = PerSample(quantile.clamp_min(1), x0);
  return at::clamp(x0, -limit, limit) / limit;
}

Sampler OnTimesteps(const DiffusionProcess& process, const std::vector<int64_t>& times, Solver solver) {
  Sampler sampler = {.solver = std::move(solver),
                     .repeat_stride = process.config().timesteps(),
                     .repaints_as_dalle2_pytorch = !IsFlow(process)};
  for (const int64_t t : times)
    sampler.grid.push_back({.time = static_cast<double>(t), .scales = ScalesAt(process, t), .noise_index = t});
  sampler.grid.back().noiseless = true;
  sampler.level = [&process](double time, const at::Tensor& like) {
    return process.Level(at::full({like.size(0)}, static_cast<int64_t>(time), like.options().dtype(at::kLong)), like);
  };
  return sampler;
}

at::Tensor ForEachSample(double value, const at::Tensor& like) {
  return at::full({like.size(0)}, value, like.options());
}

Sampler DecoderSampler(const SamplerConfig& config, const DiffusionProcess& process) {
  const int64_t timesteps = process.config().timesteps();
  Sampler sampler;
  if (config.solver() == SamplerConfig::dpm_solver) {
    sampler = DpmSolverSampler(config, process);
  } else if (config.has_steps() && config.steps() < timesteps && IsFlow(process)) {
    sampler = EulerSampler(config, process);
  } else if (config.has_steps() && config.steps() < timesteps) {
    sampler = DdimSampler(config, process, DdimTimes(0, timesteps, config.steps() + 1), config.ddim_previous_alphas());
  } else {
    sampler = DdpmSampler(process);
  }
  sampler.bound = ImageBound(config);
  return sampler;
}

Sampler PriorSampler(const PriorSamplerConfig& config, const DiffusionProcess& process, double scale) {
  const int64_t timesteps = process.config().timesteps();
  Sampler sampler;
  if (config.solver() == SamplerConfig::dpm_solver) {
    sampler = DpmSolverSampler(config, process);
  } else if (config.has_steps() && config.steps() < timesteps && IsFlow(process)) {
    sampler = EulerSampler(config, process);
  } else if (config.has_steps() && config.steps() < timesteps) {
    const std::vector<int64_t> times = config.ddim_ends_at_zero() ? DdimTimes(0, timesteps, config.steps() + 1)
                                                                  : DdimTimes(-1, timesteps, config.steps());
    sampler = DdimSampler(config, process, times, /*previous_alphas=*/true);
  } else {
    sampler = DdpmSampler(process);
  }
  sampler.bound = [config, scale](const at::Tensor& estimate) {
    const at::Tensor x0 = config.clip_estimates() ? estimate.clamp(-1, 1) : estimate;
    return config.sampling_clamp_l2norm() ? x0 * (scale / x0.norm(2, -1, /*keepdim=*/true).clamp_min(1e-12)) : x0;
  };
  return sampler;
}

Sampler ImagenSampler(const ImagenSamplerConfig& config, const ContinuousConfig& schedule) {
  const int steps = ImagenSteps(config, 1000);
  const at::Tensor times = 1 - at::arange(steps + 1, at::kDouble) / steps;
  // In fp32, as the network's levels are.
  const NoiseLevel levels = LevelAtTime(schedule, times.to(at::kFloat));
  Sampler sampler = {.solver = Ancestral};
  for (int i = 0; i <= steps; ++i) {
    sampler.grid.push_back(
        {.time = times[i].item<double>(), .scales = {levels.alpha[i].item<double>(), levels.sigma[i].item<double>()}});
  }
  sampler.level = [schedule](double time, const at::Tensor& like) {
    return LevelAtTime(schedule, ForEachSample(time, like));
  };
  return ForImagen(config, std::move(sampler));
}

Sampler ImagenSampler(const ImagenSamplerConfig& config, const ElucidatedConfig& schedule) {
  const int steps = ImagenSteps(config, 32);
  Sampler sampler = {.solver = std::bind_front(Heun, schedule, steps), .start_scale = schedule.sigma_max()};
  // Karras et al. (2022), equation 5.
  const double first = std::pow(schedule.sigma_max(), 1 / schedule.rho());
  const double last = std::pow(schedule.sigma_min(), 1 / schedule.rho());
  for (int i = 0; i < steps; ++i) {
    const double sigma = std::pow(std::lerp(first, last, i / (steps - 1.0)), schedule.rho());
    sampler.grid.push_back({.time = sigma, .scales = {1, sigma}});
  }
  sampler.grid.emplace_back();
  sampler.level = [schedule](double sigma, const at::Tensor& like) {
    return LevelAtSigma(schedule, ForEachSample(sigma, like));
  };
  return ForImagen(config, std::move(sampler));
}

}  // namespace dalle2
