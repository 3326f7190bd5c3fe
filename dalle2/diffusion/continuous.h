// Noise schedules in continuous time: the variance-preserving one (Kingma et al., 2021), flow matching's (Lipman et
// al., 2023), and EDM's (Karras et al., 2022). Their levels broadcast over images.
#pragma once

#include "absl/status/status.h"
#include "dalle2/base/torch.h"
#include "dalle2/config/config.pb.h"
#include "dalle2/diffusion/noise_level.h"

namespace dalle2 {

// An error's message starts with the field's name.
absl::Status CheckSchedule(const ContinuousConfig& config);

// A time for each sample to train on.
at::Tensor SampleTimes(const ContinuousConfig& config, const Rng& rng);

// `time` is [batch] in [0, 1], where 1 is pure noise. The level's condition is the log of its signal-to-noise ratio.
NoiseLevel LevelAtTime(const ContinuousConfig& config, const at::Tensor& time);

// `sigma` is [batch].
NoiseLevel LevelAtSigma(const ElucidatedConfig& config, const at::Tensor& sigma);

// The weight of each sample's error at a level of LevelAtTime, [batch].
at::Tensor LossWeight(const ContinuousConfig& config, const NoiseLevel& level);

}  // namespace dalle2
