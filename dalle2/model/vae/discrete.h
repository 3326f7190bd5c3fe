// DALLE-pytorch's discrete VAE, with its parameters' names, and its training through a Gumbel-softmax (Jang et al.,
// 2017). A batch holds `image`.
#pragma once

#include "dalle2/config/config.pb.h"
#include "dalle2/model/vae/vae.h"
#include "dalle2/nn/network.h"

namespace dalle2 {

class DiscreteVae : public Vae {
 public:
  explicit DiscreteVae(const DiscreteVaeConfig& config);

  // It reads `image`, `gumbel` ([batch, places, tokens], or what broadcasts to that) and `temperature`, [batch]. It
  // writes `output`, an image, `tokens`, the likeliest ones, and `divergence`, [batch].
  static Network BuildNetwork(const DiscreteVaeConfig& config);

 private:
  at::Tensor Codebook() const override { return *codebook_; }
  Tensors Choose(const at::Tensor& encoded, const at::Tensor& gumbel, const at::Tensor& temperature) const;

  DiscreteVaeConfig config_;
  const at::Tensor* codebook_;
};

class VaeObjective : public Objective {
 public:
  explicit VaeObjective(DiscreteVaeConfig config) : config_(std::move(config)) {}

  double Temperature(int64_t step) const;

  Example Prepare(const TensorMap& batch, const Rng& rng, int64_t step, const InferFn& infer) const override;
  at::Tensor Loss(const TensorMap& outputs, const TensorMap& targets) const override;

  // The network's outputs with the likeliest tokens, as DALL-E will see the images.
  static TensorMap Reconstruct(const TensorMap& batch, const InferFn& infer);

 private:
  DiscreteVaeConfig config_;
};

}  // namespace dalle2
