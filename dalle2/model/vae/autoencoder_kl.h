// The continuous autoencoder of Stable Diffusion (Rombach et al., 2022), with the parameter names of diffusers'
// AutoencoderKL. Its latents are (z - shift_factor) * scaling_factor, as diffusers' pipelines give them to a denoiser.
#pragma once

#include <string>
#include <vector>

#include "dalle2/model/vae/vae.h"

namespace dalle2 {

// The keys of diffusers' config.json, with its defaults.
struct AutoencoderKlConfig {
  int64_t in_channels = 3;
  int64_t latent_channels = 4;
  std::vector<int64_t> block_out_channels = {64};
  int64_t layers_per_block = 1;
  int64_t norm_num_groups = 32;
  double scaling_factor = 0.18215;
  double shift_factor = 0;
  bool use_quant_conv = true;
  bool use_post_quant_conv = true;
  bool mid_block_add_attention = true;
};

class AutoencoderKl : public Vae {
 public:
  explicit AutoencoderKl(const AutoencoderKlConfig& config);

  // The posterior's mean.
  at::Tensor Latent(const at::Tensor& pictures) const override { return PosteriorOf(pictures).mean; }
  Posterior PosteriorOf(const at::Tensor& pictures) const override;
  at::Tensor DecodeLatent(const at::Tensor& latent) const override;

 private:
  at::Tensor Codebook() const override;

  void AddResnets(Steps& steps, const std::string& block, int64_t count, int64_t in, int64_t out);
  void AddMiddle(Steps& steps, const std::string& half, int64_t channels);
  void AddEnd(Steps& steps, const std::string& half, int64_t in, int64_t out);

  AutoencoderKlConfig config_;
};

}  // namespace dalle2
