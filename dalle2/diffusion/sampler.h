// DDPM, DDIM and DPM-Solver++, as free functions of a denoiser.
#pragma once

#include <functional>
#include <optional>
#include <string_view>
#include <vector>

#include "dalle2/base/torch.h"
#include "dalle2/config/config.pb.h"
#include "dalle2/diffusion/process.h"

namespace dalle2 {

// The network's output at step `t`. `last_start` is the previous estimate of x_0, and zeros at first.
using Denoiser = std::function<at::Tensor(const at::Tensor& noisy, const at::Tensor& t, const at::Tensor& last_start)>;

// Fresh noise. Each purpose and index is asked for once at most.
using NoiseSource = std::function<at::Tensor(std::string_view purpose, int64_t index)>;

struct Sampler {
  // DDIM's timesteps, from high to low, where -1 is the data itself. With none it is DDPM, over all timesteps.
  std::vector<int64_t> ddim_times;
  double ddim_eta = 0;
  // DPM-Solver++(2M): DDIM, with each estimate of x_0 extrapolated from the one before.
  bool second_order = false;
  // DDIM takes a step's noise level from this many timesteps earlier.
  int64_t level_lag = 0;
  // Keeps an estimate of x_0 within what the data can be.
  std::function<at::Tensor(const at::Tensor&)> bound;
};

// Brings an estimate of a picture into [-1, 1]: by a percentile of its magnitudes if one is given, else by clipping.
at::Tensor Threshold(const at::Tensor& x0, std::optional<double> percentile);

// For pictures in [-1, 1].
Sampler PictureSampler(const SamplerConfig& config, int64_t timesteps);
// For embeddings of length `scale`.
Sampler EmbeddingSampler(const PriorSamplerConfig& config, int64_t timesteps, double scale);

// The part of the data that is given, for inpainting by RePaint (Lugmayr et al., 2022).
struct KnownPart {
  at::Tensor values;
  at::Tensor mask;  // bool. True where they are kept.
  int repeats = 1;  // Of each step.
};

// From the batch's `inpaint` and `inpaint_keep`, if it has them.
KnownPart KnownPartOf(const TensorMap& batch, int64_t size, int repeats);

// Denoises `x`, which is pure noise.
at::Tensor Denoise(const DiffusionProcess& process, const Sampler& sampler, const Denoiser& denoiser, at::Tensor x,
                   const NoiseSource& noise, const KnownPart& known = {});

// Classifier-free guidance (Ho and Salimans, 2022), with both passes in one batch. `network` gets `kept`, followed by
// `dropped` unless `scale` is 1, and with them `noisy`, `time` and, if it is asked for, `self_cond`. Of the guidance
// that lies along the kept output, the share `keep_parallel` is used (Sadat et al., 2024).
Denoiser GuidedDenoiser(std::function<TensorMap(const TensorMap&)> network, const TensorMap& kept,
                        const TensorMap& dropped, double scale, bool self_cond, double keep_parallel = 1);

}  // namespace dalle2
