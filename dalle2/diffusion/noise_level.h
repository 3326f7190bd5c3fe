// One level of noise, x_t = alpha * x_0 + sigma * noise, and what the network's output means there. Every schedule
// gives its levels in this form: process.h for discrete timesteps, and continuous.h for continuous time and for EDM.
#pragma once

#include "dalle2/base/rng.h"
#include "dalle2/base/torch.h"
#include "dalle2/config/config.pb.h"

namespace dalle2 {

// What the network is trained to output.
enum class Parameterization {
  kNoise,
  kX0,
  kV,     // alpha * noise - sigma * x_0 (Salimans and Ho, 2022, appendix D).
  kEdm,   // The preconditioned output of Karras et al. (2022), table 1. There alpha is 1.
  kFlow,  // noise - x_0, the velocity of flow matching (Lipman et al., 2023). There alpha + sigma is 1.
};

// A noise level on the host.
struct Scales {
  double alpha = 1;
  double sigma = 0;
};

// Flow matching's sigma at a time in [0, 1] (Esser et al., 2024, equation 23). `Time` is a number or a tensor.
template <typename Time>
Time FlowSigma(const Time& time, double shift) {
  return shift * time / (1 + (shift - 1) * time);
}

Parameterization ParameterizationOf(DiffusionConfig::Prediction prediction);

// A time in [0, 1] for each sample.
at::Tensor SampleLogitNormal(const LogitNormalConfig& config, const Rng& rng);

struct NoiseLevel {
  at::Tensor AddNoise(const at::Tensor& x0, const at::Tensor& noise) const { return alpha * x0 + sigma * noise; }
  // What the network is given in place of x_t.
  at::Tensor NetworkInput(const at::Tensor& noisy) const;
  // What the network should output.
  at::Tensor Target(const at::Tensor& x0, const at::Tensor& noise) const;
  // The x_0 that the network's output implies, in fp32. The channels of a learned variance are ignored.
  at::Tensor EstimateX0(const at::Tensor& noisy, const at::Tensor& output) const;

  Parameterization parameterization;
  // A value for each sample, shaped to broadcast over the data.
  at::Tensor alpha;
  at::Tensor sigma;
  at::Tensor condition;  // [batch]. What the network is told of the level, as its input "time".

  double sigma_data = 0;  // For kEdm.
  // For kNoise, 1 / alpha and sigma / alpha, if the schedule has worked them out in double precision.
  at::Tensor inverse_alpha = {};
  at::Tensor sigma_over_alpha = {};
};

}  // namespace dalle2
