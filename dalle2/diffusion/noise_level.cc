#include "dalle2/diffusion/noise_level.h"

namespace dalle2 {
namespace {

// c_in of Karras et al.
at::Tensor EdmInputScale(const NoiseLevel& level) {
  return (level.sigma.square() + level.sigma_data * level.sigma_data).rsqrt();
}

}  // namespace

Parameterization ParameterizationOf(DiffusionConfig::Prediction prediction) {
  if (prediction == DiffusionConfig::x_start) return Parameterization::kX0;
  if (prediction == DiffusionConfig::flow) return Parameterization::kFlow;
  return prediction == DiffusionConfig::v ? Parameterization::kV : Parameterization::kNoise;
}

at::Tensor SampleLogitNormal(const LogitNormalConfig& config, const Rng& rng) {
  return (rng.Normal() * config.std() + config.mean()).sigmoid();
}

at::Tensor NoiseLevel::NetworkInput(const at::Tensor& noisy) const {
  return parameterization == Parameterization::kEdm ? noisy * EdmInputScale(*this) : noisy;
}

at::Tensor NoiseLevel::Target(const at::Tensor& x0, const at::Tensor& noise) const {
  if (parameterization == Parameterization::kNoise) return noise;
  if (parameterization == Parameterization::kX0) return x0;
  if (parameterization == Parameterization::kV) return alpha * noise - sigma * x0;
  if (parameterization == Parameterization::kFlow) return noise - x0;
  // This is (x_0 - c_skip * x_t) / c_out, whose error needs no loss weight.
  const at::Tensor c_in = EdmInputScale(*this);
  return sigma * c_in / sigma_data * x0 - sigma_data * c_in * noise;
}

at::Tensor NoiseLevel::EstimateX0(const at::Tensor& noisy, const at::Tensor& output) const {
  at::Tensor prediction = output.slice(1, 0, noisy.size(1)).to(at::kFloat);
  if (parameterization == Parameterization::kX0) return prediction;
  if (parameterization == Parameterization::kV) return alpha * noisy - sigma * prediction;
  if (parameterization == Parameterization::kFlow) return noisy - sigma * prediction;
  if (parameterization == Parameterization::kEdm) {
    const at::Tensor c_in = EdmInputScale(*this);
    const at::Tensor c_skip = (sigma_data * c_in).square();
    const at::Tensor c_out = sigma * sigma_data * c_in;
    return c_skip * noisy + c_out * prediction;
  }
  if (inverse_alpha.defined()) return inverse_alpha * noisy - sigma_over_alpha * prediction;
  return (noisy - sigma * prediction) / alpha.clamp_min(1e-8);
}

}  // namespace dalle2
