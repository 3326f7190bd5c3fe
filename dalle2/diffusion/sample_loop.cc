#include "dalle2/diffusion/sample_loop.h"

#include <algorithm>
#include <cmath>

#include "dalle2/data/batch.h"

namespace dalle2 {
namespace {

// Takes x back from the point `next` to the noisier `now`.
at::Tensor Renoise(const Sampler& sampler, const at::Tensor& x, const Scales& now, const Scales& next,
                   const at::Tensor& noise) {
  const double ratio = now.alpha / next.alpha;
  const double left = ratio * next.sigma;  // Of the noise that x already has.
  const double added = sampler.repaints_as_dalle2_pytorch
                           ? now.sigma - left
                           : std::sqrt(std::max(now.sigma * now.sigma - left * left, 0.0));
  return ratio * x + added * noise;
}

}  // namespace

InpaintCondition InpaintCondition::Of(const TensorMap& batch, at::IntArrayRef size, int repeats) {
  if (!batch.contains(keys::kInpaintImage)) return {};
  const auto resized = [&](const char* name) { return at::upsample_nearest2d(batch.at(name).to(at::kFloat), size); };
  return {resized(keys::kInpaintImage) * 2 - 1, resized(keys::kInpaintKeep) > 0, repeats};
}

at::Tensor SampleLoop(const Sampler& sampler, const Denoiser& denoiser, const at::Tensor& start,
                      const NoiseSource& noise, const InpaintCondition& inpaint, const StartImage& image) {
  const auto level = [&](double time) { return sampler.level(time, start); };
  const int64_t steps = sampler.steps();
  const int64_t first = image.values.defined() ? steps - StepsAtStrength(steps, image.strength) : 0;
  CHECK(!image.values.defined() || (first >= 0 && first < steps));
  at::Tensor x = image.values.defined() ? level(sampler.grid[first].time).AddNoise(image.values, start)
                                        : start * sampler.start_scale;
  at::Tensor x0 = at::zeros_like(x);
  const auto denoise = [&](const at::Tensor& noisy, double time) {
    const NoiseLevel at_time = level(time);
    const at::Tensor output = denoiser(at_time.NetworkInput(noisy), at_time.condition, x0);
    const at::Tensor unclipped = at_time.EstimateX0(noisy, output);
    x0 = sampler.bound(unclipped);
    return Estimate{output, x0, unclipped};
  };

  for (int64_t i = first; i < steps; ++i) {
    const GridPoint* before = i == first ? nullptr : &sampler.grid[i - 1];
    const GridPoint& now = sampler.grid[i];
    const GridPoint& next = sampler.grid[i + 1];
    const at::Tensor before_x0 = x0;  // NOLINT(performance-unnecessary-copy-initialization): denoise replaces x0.
    const bool last = i + 1 == steps;
    const int repeats = last && !sampler.repaints_as_dalle2_pytorch ? 1 : inpaint.repeats;
    for (int repeat = 0; repeat < repeats; ++repeat) {
      const int64_t index = now.noise_index + repeat * sampler.repeat_stride;
      if (inpaint.mask.defined())
        x = at::where(inpaint.mask, level(now.time).AddNoise(inpaint.values, noise("known", index)), x);
      x = sampler.solver({before, now, next, x, before_x0, denoise, level, [&] { return noise("step", index); }});
      if (repeat + 1 < repeats && !last) x = Renoise(sampler, x, now.scales, next.scales, noise("back", index));
    }
  }
  if (sampler.clips_result) x = x.clamp(-1, 1);
  return inpaint.mask.defined() ? at::where(inpaint.mask, inpaint.values, x) : x;
}

Denoiser GuidedDenoiser(std::function<TensorMap(const TensorMap&)> network, const TensorMap& kept,
                        const TensorMap& dropped, double scale, bool self_cond, double keep_parallel) {
  return [network = std::move(network), conditions = scale == 1 ? kept : JoinBatches({kept, dropped}), scale, self_cond,
          keep_parallel](const at::Tensor& noisy, const at::Tensor& t, const at::Tensor& last_x0) {
    const auto both = [scale](const at::Tensor& x) { return scale == 1 ? x : at::cat({x, x}); };
    TensorMap inputs = conditions;
    inputs["noisy"] = both(noisy);
    inputs["time"] = both(t);
    if (self_cond) inputs["self_cond"] = both(last_x0);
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
