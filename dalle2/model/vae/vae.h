// Between images, [batch, channels, height, width] in [0, 1], and grids of tokens or latents. A latent is a feature
// map. A discrete VAE's has vectors of its codebook. A continuous VAE has no codebook, and so no tokens.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "dalle2/base/torch.h"
#include "dalle2/nn/module.h"

namespace dalle2 {

class Vae : public Module {
 public:
  struct Shape {
    int64_t tokens;  // 0 for a continuous VAE.
    int64_t latent_dim;
    int64_t stride;  // Pixels on each side of a token.
    int64_t channels;
  };
  // A Gaussian over latents. A discrete VAE's has no deviation.
  struct Posterior {
    at::Tensor mean;
    at::Tensor deviation = {};
  };
  // A part of the encoder or the decoder. Its parameters are those whose names begin with its own.
  struct Step {
    std::string name;
    std::function<at::Tensor(const at::Tensor&)> run;
  };

  const Shape& shape() const { return shape_; }

  // From now on the encoder's convolutions run in this precision. Their weights are cast once, here.
  void SetEncoderPrecision(at::ScalarType precision);

  // A feature map in fp32, from which the tokens are chosen.
  at::Tensor Encode(const at::Tensor& pictures) const;
  // int64 [batch, places], row by row.
  at::Tensor Tokenize(const at::Tensor& pictures) const { return Scores(Encode(pictures)).argmax(2); }
  // Of a square image's tokens.
  at::Tensor Decode(const at::Tensor& tokens) const;

  virtual at::Tensor Latent(const at::Tensor& pictures) const;
  virtual Posterior PosteriorOf(const at::Tensor& pictures) const { return {Latent(pictures)}; }
  // A discrete VAE first moves each vector to the nearest of the codebook.
  virtual at::Tensor DecodeLatent(const at::Tensor& latent) const;

 protected:
  using Steps = std::vector<Step>;

  explicit Vae(const Shape& shape) : shape_(shape) {}

  static at::Tensor Run(const Steps& steps, at::Tensor x);

  // Adds a child that maps a feature map to another, as a step.
  template <typename Child, typename... Arguments>
  void Append(Steps& steps, const std::string& name, const Arguments&... arguments) {
    const Child* child = Add<Child>(name, arguments...);
    steps.push_back({name, [child](const at::Tensor& x) { return child->Forward(x); }});
  }
  // Adds to the last step.
  static void Then(Steps& steps, std::function<at::Tensor(const at::Tensor&)> next);
  static at::Tensor Doubled(const at::Tensor& map);

  // [tokens, latent_dim]
  virtual at::Tensor Codebook() const = 0;
  // From the encoder's output to [batch, places, tokens]. The highest is chosen.
  virtual at::Tensor Scores(const at::Tensor& encoded) const;
  at::Tensor Nearness(const at::Tensor& latent) const;

  Steps encoder_;
  Steps decoder_;

 private:
  at::Tensor Embed(const at::Tensor& tokens, int64_t rows) const;

  Shape shape_;
  at::ScalarType encoder_precision_ = at::kFloat;
};

}  // namespace dalle2
