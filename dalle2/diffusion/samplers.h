// From a model's sampler section to its grid and its solver. The grids are those of the Python originals.
#pragma once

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

// The steps of diffusers' DPMSolverMultistepScheduler, which are fewer than the timesteps. The network is told a
// timestep, or with flow matching sigma times the number of timesteps. The process must outlive the result.
Sampler DitSampler(const DitSamplerConfig& config, const DiffusionProcess& process, bool on_pixels);

}  // namespace dalle2
