// The checkpoints that DALLE-pytorch's train_vae.py and train_dalle.py write, and their `hparams`.
#pragma once

#include "absl/status/statusor.h"
#include "dalle2/compat/python_weights.h"

namespace dalle2 {

// Each has the training settings that are the script's defaults.
absl::StatusOr<Config> VaeConfigOf(const Pickled& hparams);
// It lacks what the VAE decides.
absl::StatusOr<Config> DalleConfigOf(const Pickled& hparams);

// With Adam's moments, if the file has them.
absl::StatusOr<Imported> ImportDalle(const TorchFile& file, const ModelLayout& layout);

// As torch.save gets them.
c10::IValue VaeCheckpoint(const Config& config, const TensorMap& weights);
c10::IValue DalleCheckpoint(const Config& config, const Config& vae, const TensorMap& state);

}  // namespace dalle2
