#include "dalle2/model/dit/sampler.h"

#include <cmath>

#include "dalle2/diffusion/solvers.h"

namespace dalle2 {
namespace {

// Lin et al. (2024), table 2, with NumPy's rounding of halves to even numbers.
std::vector<int64_t> SpacedTimes(DitSamplerConfig::Spacing spacing, int64_t timesteps, int64_t steps) {
  const auto count = static_cast<double>(timesteps);
  std::vector<int64_t> times;
  for (int64_t i = steps; i > 0; --i) {
    if (spacing == DitSamplerConfig::leading) {
      times.push_back(timesteps / (steps + 1) * i);
    } else if (spacing == DitSamplerConfig::trailing) {
      const double stride = (count - count / steps) - count;  // As arange works it out.
      times.push_back(std::llrint(count + stride * (steps - i)) - 1);
    } else {
      times.push_back(std::llrint((count - 1) / steps * i));
    }
  }
  times.push_back(-1);
  return times;
}

// Its times are sigmas.
Sampler FlowSampler(int64_t timesteps, int64_t steps, double shift) {
  Sampler sampler = {.repeat_stride = steps};
  const auto count = static_cast<double>(timesteps);
  for (int64_t i = steps; i >= 0; --i) {
    // In linspace's order of operations, since the network is told a number that is rounded down.
    const double alpha = i == steps ? 1 / count : (1 / count - 1) / steps * i + 1;
    const double sigma = FlowSigma(1 - alpha, shift);
    sampler.grid.push_back({.time = sigma, .scales = {1 - sigma, sigma}, .noise_index = i});
  }
  sampler.level = [count](double sigma, const at::Tensor& like) {
    const auto each = [&](double value) { return PerSample(ForEachSample(value, like), like); };
    return NoiseLevel{Parameterization::kFlow, each(1 - sigma), each(sigma),
                      ForEachSample(std::floor(sigma * count), like)};
  };
  return sampler;
}

}  // namespace

Sampler DitSampler(const DitSamplerConfig& config, const DiffusionProcess& process, bool on_pixels) {
  const DiffusionConfig& diffusion = process.config();
  const double shift = config.has_flow_shift() ? config.flow_shift() : diffusion.flow_shift();
  Sampler sampler =
      diffusion.prediction() == DiffusionConfig::flow
          ? FlowSampler(diffusion.timesteps(), config.steps(), shift)
          : OnTimesteps(process, SpacedTimes(config.timestep_spacing(), diffusion.timesteps(), config.steps()), {});
  sampler.solver = DpmSolver;
  if (config.solver() == DitSamplerConfig::ddim) sampler.solver = std::bind_front(Ddim, 0);
  sampler.repaints_as_dalle2_pytorch = false;
  if (on_pixels) sampler.bound = ImageBound(config);
  return sampler;
}

}  // namespace dalle2
