#include "dalle2/diffusion/sampler.h"

#include <algorithm>
#include <cmath>

namespace dalle2 {
namespace {

at::Tensor Times(int64_t t, const at::Tensor& x) { return at::full({x.size(0)}, t, x.options().dtype(at::kLong)); }

// DALLE2-pytorch's grids, in its own float32 rounding: evenly from `first` to `timesteps`, less the last.
std::vector<int64_t> DdimTimes(int64_t first, int64_t timesteps, int64_t count) {
  const at::Tensor grid = at::linspace(first, timesteps, count + 1).to(at::kLong);
  std::vector<int64_t> times(grid.data_ptr<int64_t>(), grid.data_ptr<int64_t>() + count);
  std::ranges::reverse(times);
  times.erase(std::ranges::unique(times).begin(), times.end());
  return times;
}

struct Step {
  int64_t t;
  int64_t next;
  at::Tensor x;
  at::Tensor output;
  at::Tensor x0;
  std::function<at::Tensor()> noise;
};

// Ho et al. (2020), algorithm 2.
at::Tensor Ddpm(const DiffusionProcess& process, const Step& step) {
  const auto [mean, log_variance] = process.Reverse(step.output, step.x0, step.x, Times(step.t, step.x));
  return step.t == 0 ? mean : mean + (0.5 * log_variance).exp() * step.noise();
}

// Song et al. (2021), equations 12 and 16.
at::Tensor Ddim(const DiffusionProcess& process, const Sampler& sampler, const Step& step) {
  if (step.next < 0) return step.x0;
  const auto level = [&](int64_t t) { return t < sampler.level_lag ? 1 : process.alpha_bar(t - sampler.level_lag); };
  const double now = level(step.t);
  const double next = level(step.next);
  const double sigma = sampler.ddim_eta * std::sqrt((1 - now / next) * (1 - next) / (1 - now));
  const double signal = process.alpha_bar(step.t);
  const at::Tensor implied_noise = (step.x - std::sqrt(signal) * step.x0) / std::sqrt(1 - signal);
  const at::Tensor mean =
      std::sqrt(next) * step.x0 + std::sqrt(std::max(1 - next - sigma * sigma, 0.0)) * implied_noise;
  return sigma > 0 && step.next > 0 ? mean + sigma * step.noise() : mean;
}

// Lu et al. (2022), algorithm 2: how far beyond its estimate the step from `now` to `next` aims, as a share of that
// estimate's change since `before`.
double Overshoot(const DiffusionProcess& process, int64_t before, int64_t now, int64_t next) {
  const auto log_snr = [&](int64_t t) {
    return std::log(std::max(process.alpha_bar(t), 1e-30) / (1 - process.alpha_bar(t)));
  };
  return (log_snr(next) - log_snr(now)) / (2 * (log_snr(now) - log_snr(before)));
}

// Back from step `from` to the noisier `to`. The noise has DALLE2-pytorch's weight, which is below the process's own.
at::Tensor Renoise(const DiffusionProcess& process, const at::Tensor& x, int64_t from, int64_t to,
                   const at::Tensor& noise) {
  const double ratio = std::sqrt(process.alpha_bar(to) / process.alpha_bar(from));
  return ratio * x + (std::sqrt(1 - process.alpha_bar(to)) - ratio * std::sqrt(1 - process.alpha_bar(from))) * noise;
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

KnownPart KnownPartOf(const TensorMap& batch, int64_t size, int repeats) {
  if (!batch.contains("inpaint")) return {};
  const auto resized = [&](const char* name) {
    return at::upsample_nearest2d(batch.at(name).to(at::kFloat), {size, size});
  };
  return {resized("inpaint") * 2 - 1, resized("inpaint_keep") > 0, repeats};
}

Sampler PictureSampler(const SamplerConfig& config, int64_t timesteps) {
  std::optional<double> percentile;
  if (config.dynamic_thresholding()) percentile = config.dynamic_thresholding_percentile();
  Sampler sampler = {.ddim_eta = config.ddim_eta(),
                     .bound = [percentile](const at::Tensor& x0) { return Threshold(x0, percentile); }};
  if (config.solver() == SamplerConfig::dpm_solver) {
    sampler.second_order = true;
    const int64_t steps = std::min<int64_t>(config.has_steps() ? config.steps() : 20, timesteps);
    for (int64_t i = steps; i >= 0; --i) sampler.ddim_times.push_back(timesteps * i / steps - 1);
  } else if (config.has_steps() && config.steps() < timesteps)
    sampler.ddim_times = DdimTimes(0, timesteps, config.steps() + 1);
  return sampler;
}

Sampler EmbeddingSampler(const PriorSamplerConfig& config, int64_t timesteps, double scale) {
  const auto bound = [config, scale](const at::Tensor& estimate) {
    const at::Tensor x0 = config.clip_estimates() ? estimate.clamp(-1, 1) : estimate;
    return config.sampling_clamp_l2norm() ? x0 * (scale / x0.norm(2, -1, /*keepdim=*/true).clamp_min(1e-12)) : x0;
  };
  Sampler sampler = {.ddim_eta = config.ddim_eta(), .level_lag = 1, .bound = bound};
  if (config.has_steps() && config.steps() < timesteps) sampler.ddim_times = DdimTimes(-1, timesteps, config.steps());
  return sampler;
}

at::Tensor Denoise(const DiffusionProcess& process, const Sampler& sampler, const Denoiser& denoiser, at::Tensor x,
                   const NoiseSource& noise, const KnownPart& known) {
  const int64_t timesteps = process.config().timesteps();
  std::vector<int64_t> times = sampler.ddim_times;
  for (int64_t t = timesteps - 1; sampler.ddim_times.empty() && t >= -1; --t) times.push_back(t);
  at::Tensor x0 = at::zeros_like(x);
  for (size_t i = 0; i + 1 < times.size(); ++i) {
    const at::Tensor t = Times(times[i], x);
    const at::Tensor earlier = x0;
    for (int repeat = 0; repeat < known.repeats; ++repeat) {
      const int64_t index = times[i] + repeat * timesteps;
      if (known.mask.defined()) x = at::where(known.mask, process.AddNoise(known.values, t, noise("known", index)), x);
      const at::Tensor output = denoiser(x, t, x0);
      x0 = sampler.bound(process.EstimateStart(output, x, t));
      const bool extrapolates = sampler.second_order && i > 0 && i + 2 < times.size();
      const at::Tensor aim =
          extrapolates ? x0 + (x0 - earlier) * Overshoot(process, times[i - 1], times[i], times[i + 1]) : x0;
      const Step step = {times[i], times[i + 1], x, output, aim, [&] { return noise("step", index); }};
      x = sampler.ddim_times.empty() ? Ddpm(process, step) : Ddim(process, sampler, step);
      if (repeat + 1 < known.repeats && i + 2 < times.size())
        x = Renoise(process, x, step.next, step.t, noise("back", index));
    }
  }
  return known.mask.defined() ? at::where(known.mask, known.values, x) : x;
}

Denoiser GuidedDenoiser(std::function<TensorMap(const TensorMap&)> network, const TensorMap& kept,
                        const TensorMap& dropped, double scale, bool self_cond, double keep_parallel) {
  return [network = std::move(network), conditions = scale == 1 ? kept : JoinBatches({kept, dropped}), scale, self_cond,
          keep_parallel](const at::Tensor& noisy, const at::Tensor& t, const at::Tensor& last_start) {
    const auto both = [scale](const at::Tensor& x) { return scale == 1 ? x : at::cat({x, x}); };
    TensorMap inputs = conditions;
    inputs["noisy"] = both(noisy);
    inputs["time"] = both(t);
    if (self_cond) inputs["self_cond"] = both(last_start);
    at::Tensor output = network(inputs).at("output").to(at::kFloat);
    if (scale == 1) return output;
    const Tensors halves = output.chunk(2);
    const at::Tensor push = halves[0] - halves[1];
    output = halves[1] + push * scale;
    if (keep_parallel == 1) return output;
    const at::Tensor along =
        (push * halves[0]).flatten(1).sum(1) / halves[0].square().flatten(1).sum(1).clamp_min(1e-24);
    return output - halves[0] * PerSample(along * ((1 - keep_parallel) * (scale - 1)), output);
  };
}

}  // namespace dalle2
