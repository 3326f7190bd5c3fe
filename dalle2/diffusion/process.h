// A discrete-time Gaussian diffusion (Ho et al., 2020), for data of any shape. `t` is int64 [batch], from 0.
//
// Flow matching is the same with other levels: timestep t is at the time (t + 1) / timesteps.
#pragma once

#include <vector>

#include "absl/status/statusor.h"
#include "dalle2/base/rng.h"
#include "dalle2/base/torch.h"
#include "dalle2/config/config.pb.h"
#include "dalle2/diffusion/noise_level.h"

namespace dalle2 {

// The variance that each timestep adds. Flow matching has none.
std::vector<double> Betas(const DiffusionConfig& config);

class DiffusionProcess {
 public:
  struct Gaussian {
    at::Tensor mean;
    at::Tensor log_variance;
  };

  // An error's message starts with the field's name. With flow matching, config() has no learned variance by default.
  static absl::StatusOr<DiffusionProcess> Create(DiffusionConfig config, at::Device device);

  const DiffusionConfig& config() const { return config_; }
  // The share of the signal's variance that is left at step t.
  double alpha_bar(int64_t t) const { return alpha_bar_[t]; }
  const Scales& scales(int64_t t) const { return scales_[t]; }

  // A timestep for each sample to train on.
  at::Tensor SampleTimesteps(const Rng& rng) const;

  // The level of each sample's timestep, shaped to broadcast over `like`.
  NoiseLevel Level(const at::Tensor& t, const at::Tensor& like) const;

  // With a learned variance the network's output has two halves along dimension 1. This is the first.
  at::Tensor Prediction(const at::Tensor& output) const;

  // q(x_{t-1} | x_t, x_0).
  Gaussian Posterior(const at::Tensor& x0, const at::Tensor& noisy, const at::Tensor& t) const;

  // p(x_{t-1} | x_t): the posterior around an estimate of x_0, with the network's own variance if it learns one.
  Gaussian Reverse(const at::Tensor& output, const at::Tensor& x0, const at::Tensor& noisy, const at::Tensor& t) const;

  // [batch]
  at::Tensor LossWeight(const at::Tensor& t) const;

 private:
  enum Table {
    kSignal,
    kNoise,
    kInverseSignal,
    kNoiseOverSignal,
    kPosteriorOfStart,
    kPosteriorOfNoisy,
    kPosteriorLogVariance,
    kLogBeta,
    kLossWeight,
    kTables,
  };

  DiffusionProcess(DiffusionConfig config, at::Device device);
  // Each fills alpha_bar_, scales_ and all rows of the table but kLossWeight.
  void TabulateBetas(const at::Tensor& host);
  void TabulateFlow(const at::Tensor& host);
  at::Tensor At(Table table, const at::Tensor& t, const at::Tensor& like) const;

  DiffusionConfig config_;
  std::vector<double> alpha_bar_;
  std::vector<Scales> scales_;
  at::Tensor tables_;  // [kTables, timesteps], on the device.
};

}  // namespace dalle2
