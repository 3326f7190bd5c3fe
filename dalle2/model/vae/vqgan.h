// The autoencoder of VQGAN (Esser et al., 2021), with taming-transformers' names.
#pragma once

#include <string>

#include "dalle2/config/config.pb.h"
#include "dalle2/model/vae/vae.h"

namespace dalle2 {

class Vqgan : public Vae {
 public:
  explicit Vqgan(const VqganConfig& config);

  // Before it is quantised, unless tokens are scored.
  at::Tensor Latent(const at::Tensor& pictures) const override {
    return gumbel_ ? Vae::Latent(pictures) : Encode(pictures);
  }

 private:
  at::Tensor Codebook() const override { return *codebook_; }
  at::Tensor Scores(const at::Tensor& encoded) const override {
    return gumbel_ ? Vae::Scores(encoded) : Nearness(encoded);
  }

  // Returns the channels after it.
  int64_t AddLevel(Steps& steps, const std::string& name, const VqganConfig& config, int level, int blocks, int64_t in);
  void AddMiddle(Steps& steps, const std::string& half, int64_t channels);
  void AddEnd(Steps& steps, const std::string& half, int64_t in, int64_t out);

  bool gumbel_;
  const at::Tensor* codebook_;
};

}  // namespace dalle2
