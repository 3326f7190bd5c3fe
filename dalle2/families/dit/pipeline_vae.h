// The vae/ of a PixArt pipeline. Those pipelines need a VAE even for pixels, and they know no shift_factor.
#pragma once

#include "dalle2/compat/json_section.h"
#include "dalle2/encoders/frozen_vae.h"

namespace dalle2 {

// A model of diffusers, as it is saved.
struct DiffusersModel {
  Json config;
  TensorMap weights;
};

// An AutoencoderTiny that passes an image on as it is.
DiffusersModel IdentityVae(int64_t channels);
bool IsIdentityVae(const Json& config);

// An AutoencoderKL with no shift_factor, whose latents are those of `vae` times `scale`. `vae` is one of diffusers.
DiffusersModel UnshiftedVae(const FrozenVae& vae, double scale);

}  // namespace dalle2
