// The folder in which diffusers keeps an AutoencoderKL: config.json and its weights.
#pragma once

#include <array>
#include <optional>

#include "absl/status/statusor.h"
#include "dalle2/io/file.h"
#include "dalle2/model/vae/autoencoder_kl.h"

namespace dalle2 {

// The names that the weights may have, best first.
inline constexpr std::array kDiffusersVaeWeights = {
    "diffusion_pytorch_model.safetensors", "diffusion_pytorch_model.bin", "diffusion_pytorch_model.fp16.safetensors"};

// `folder` itself, or its vae/ if it is a pipeline's. Nothing if it is not of diffusers.
std::optional<Path> DiffusersVaeIn(const Path& folder);

absl::StatusOr<AutoencoderKlConfig> ReadAutoencoderKlConfig(const Path& folder);

// Of any model of diffusers. From one file or from shards, in safetensors if there are any, and in fp16 only if there
// is nothing else.
absl::StatusOr<TensorMap> ReadDiffusersWeights(const Path& folder);

// Under the names of today's diffusers, whichever the file has.
absl::StatusOr<TensorMap> ReadAutoencoderKlWeights(const Path& folder);

}  // namespace dalle2
