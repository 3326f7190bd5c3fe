// DDPM and DDIM, as free functions of a denoiser.
#pragma once

#include <functional>

#include "dalle2/base/torch.h"
#include "dalle2/config/config.pb.h"
#include "dalle2/diffusion/process.h"

namespace dalle2 {

// The network's output at step `t`. `last_start` is the previous estimate of x_0, and zeros at first.
using Denoiser = std::function<at::Tensor(const at::Tensor& noisy, const at::Tensor& t, const at::Tensor& last_start)>;

// The fresh noise that the step from `t` adds.
using NoiseSource = std::function<at::Tensor(int64_t t)>;

// Denoises `x`, which is pure noise, to data in about [-1, 1].
at::Tensor Denoise(const DiffusionProcess& process, const SamplerConfig& config, const Denoiser& denoiser, at::Tensor x,
                   const NoiseSource& noise);

}  // namespace dalle2
