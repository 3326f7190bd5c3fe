// Diffusion in continuous time: the variance-preserving process (Kingma et al., 2021) and the elucidated one (Karras et
// al., 2022). Both are linear, so a level of noise is a row of coefficients.
#pragma once

#include <functional>

#include "dalle2/base/torch.h"
#include "dalle2/config/config.pb.h"
#include "dalle2/diffusion/sampler.h"

namespace dalle2 {

// Each is [batch, 1, 1, 1].
struct NoiseLevel {
  // `time` is [batch] in [0, 1], where 1 is pure noise.
  static NoiseLevel AtTime(const ContinuousConfig& config, const at::Tensor& time);
  // `sigma` is [batch].
  static NoiseLevel AtSigma(const ElucidatedConfig& config, const at::Tensor& sigma);

  at::Tensor AddNoise(const at::Tensor& x0, const at::Tensor& draw) const { return signal * x0 + noise * draw; }
  at::Tensor Target(const at::Tensor& x0, const at::Tensor& draw) const {
    return target_of_x0 * x0 + target_of_noise * draw;
  }
  at::Tensor EstimateStart(const at::Tensor& noisy, const at::Tensor& output) const {
    return (skip * noisy + out * output) / divisor;
  }

  at::Tensor signal;
  at::Tensor noise;
  at::Tensor input;      // Multiplies what the network is given.
  at::Tensor condition;  // What the network is told of the level.
  at::Tensor target_of_x0;
  at::Tensor target_of_noise;
  at::Tensor weight;  // Of the error.
  at::Tensor skip;
  at::Tensor out;
  at::Tensor divisor;
};

// An estimate of x_0, within what the data can be. `last_start` is the one before, and zeros at first.
using Estimator =
    std::function<at::Tensor(const at::Tensor& noisy, const NoiseLevel& level, const at::Tensor& last_start)>;

// Both begin with `x`, which is standard noise.
at::Tensor SampleAncestrally(const ContinuousConfig& config, int steps, const Estimator& estimate, at::Tensor x,
                             const NoiseSource& noise, const KnownPart& known);
at::Tensor SampleByHeun(const ElucidatedConfig& config, int steps, const Estimator& estimate, at::Tensor x,
                        const NoiseSource& noise, const KnownPart& known);

}  // namespace dalle2
