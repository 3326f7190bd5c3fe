#include "dalle2/diffusion/sampler.h"

#include <algorithm>
#include <cmath>

namespace dalle2 {
namespace {

at::Tensor Threshold(const at::Tensor& x0, const SamplerConfig& config) {
  if (!config.dynamic_thresholding()) return x0.clamp(-1, 1);
  // Saharia et al. (2022), section 2.3. at::quantile would make the host wait for the device.
  const at::Tensor sorted = std::get<0>(x0.flatten(1).abs().sort(1));
  const double rank = config.dynamic_thresholding_percentile() * static_cast<double>(sorted.size(1) - 1);
  const at::Tensor quantile =
      at::lerp(sorted.select(1, static_cast<int64_t>(std::floor(rank))),
               sorted.select(1, static_cast<int64_t>(std::ceil(rank))), rank - std::floor(rank));
  const at::Tensor limit = PerSample(quantile.clamp_min(1), x0);
  return at::clamp(x0, -limit, limit) / limit;
}

at::Tensor Times(int64_t t, const at::Tensor& x) { return at::full({x.size(0)}, t, x.options().dtype(at::kLong)); }

// Ho et al. (2020), algorithm 2.
at::Tensor Ddpm(const DiffusionProcess& process, const SamplerConfig& config, const Denoiser& denoiser, at::Tensor x,
                const NoiseSource& noise) {
  at::Tensor x0 = at::zeros_like(x);
  for (int64_t t = process.config().timesteps() - 1; t >= 0; --t) {
    const at::Tensor times = Times(t, x);
    const at::Tensor output = denoiser(x, times, x0);
    x0 = Threshold(process.EstimateStart(output, x, times), config);
    const auto [mean, log_variance] = process.Reverse(output, x0, x, times);
    x = t == 0 ? mean : mean + (0.5 * log_variance).exp() * noise(t);
  }
  return x;
}

// DALLE2-pytorch's grid, in its own float32 rounding, from high to 0.
std::vector<int64_t> DdimTimes(int64_t timesteps, int64_t steps) {
  const at::Tensor grid = at::linspace(0, timesteps, steps + 2).to(at::kLong);
  std::vector<int64_t> times(grid.data_ptr<int64_t>(), grid.data_ptr<int64_t>() + steps + 1);
  std::ranges::reverse(times);
  times.erase(std::ranges::unique(times).begin(), times.end());
  return times;
}

// Song et al. (2021), equations 12 and 16.
at::Tensor Ddim(const DiffusionProcess& process, const SamplerConfig& config, const Denoiser& denoiser, at::Tensor x,
                const NoiseSource& noise) {
  const std::vector<int64_t> grid = DdimTimes(process.config().timesteps(), config.steps());
  at::Tensor x0 = at::zeros_like(x);
  for (size_t i = 0; i + 1 < grid.size(); ++i) {
    const at::Tensor times = Times(grid[i], x);
    x0 = Threshold(process.EstimateStart(denoiser(x, times, x0), x, times), config);
    const double now = process.alpha_bar(grid[i]);
    const double next = process.alpha_bar(grid[i + 1]);
    const double sigma = config.ddim_eta() * std::sqrt((1 - now / next) * (1 - next) / (1 - now));
    const at::Tensor implied_noise = (x - std::sqrt(now) * x0) / std::sqrt(1 - now);
    x = std::sqrt(next) * x0 + std::sqrt(std::max(1 - next - sigma * sigma, 0.0)) * implied_noise;
    if (sigma > 0 && grid[i + 1] > 0) x = x + sigma * noise(grid[i]);
  }
  return x;
}

}  // namespace

at::Tensor Denoise(const DiffusionProcess& process, const SamplerConfig& config, const Denoiser& denoiser, at::Tensor x,
                   const NoiseSource& noise) {
  const bool skips_steps = config.has_steps() && config.steps() < process.config().timesteps();
  return (skips_steps ? Ddim : Ddpm)(process, config, denoiser, std::move(x), noise);
}

}  // namespace dalle2
