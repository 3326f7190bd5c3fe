// From a model's sampler section to its grid and its solver. The grids are those of the Python originals.
#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "dalle2/diffusion/process.h"
#include "dalle2/diffusion/sample_loop.h"

namespace dalle2 {

// For images in [-1, 1]. The process must outlive the result.
Sampler DecoderSampler(const SamplerConfig& config, const DiffusionProcess& process);

// For embeddings of length `scale`. The process must outlive the result.
Sampler PriorSampler(const PriorSamplerConfig& config, const DiffusionProcess& process, double scale);

// For images in [-1, 1].
Sampler ImagenSampler(const ImagenSamplerConfig& config, const ContinuousConfig& schedule);
Sampler ImagenSampler(const ImagenSamplerConfig& config, const ElucidatedConfig& schedule);

// The parts that a family builds a sampler of its own from.

// A grid of the process's timesteps, in which -1 is the data itself. The process must outlive the result.
Sampler OnTimesteps(const DiffusionProcess& process, const std::vector<int64_t>& times, Solver solver);

// [batch], for a batch `like`.
at::Tensor ForEachSample(double value, const at::Tensor& like);

// Brings an estimate of an image into [-1, 1]: by a percentile of its magnitudes if one is given, else by clipping.
at::Tensor Threshold(const at::Tensor& x0, std::optional<double> percentile);

// Sampler::bound for a sampler section that has dynamic_thresholding.
template <typename AnySamplerConfig>
std::function<at::Tensor(const at::Tensor&)> ImageBound(const AnySamplerConfig& config) {
  std::optional<double> percentile;
  if (config.dynamic_thresholding()) percentile = config.dynamic_thresholding_percentile();
  return [percentile](const at::Tensor& x0) { return Threshold(x0, percentile); };
}

}  // namespace dalle2
