// The steps of diffusers' DPMSolverMultistepScheduler, which are fewer than the timesteps.
#pragma once

#include "dalle2/config/config.pb.h"
#include "dalle2/diffusion/samplers.h"

namespace dalle2 {

// The network is told a timestep, or with flow matching sigma times the number of timesteps. The process must outlive
// the result.
Sampler DitSampler(const DitSamplerConfig& config, const DiffusionProcess& process, bool on_pixels);

}  // namespace dalle2
