// What DALL-E 1's transformer is trained to do (Ramesh et al., 2021, section 2.2), and how it samples.
//
// A batch holds `tokens`, [batch, text_seq_len] with zeros after the text, and `image_tokens`, [batch, places].
#pragma once

#include <functional>

#include "dalle2/config/config.pb.h"
#include "dalle2/nn/network.h"

namespace dalle2 {

class Dalle : public Objective {
 public:
  // Uniform noise in (0, 1), [batch, num_image_tokens], for the token at a place in the image.
  using Noise = std::function<at::Tensor(int64_t place)>;

  explicit Dalle(DalleConfig resolved) : config_(std::move(resolved)) {}

  const DalleConfig& config() const { return config_; }

  Example Prepare(const TensorMap& batch, const Rng& rng, int64_t step, const InferFn& infer) const override;
  at::Tensor Loss(const TensorMap& outputs, const TensorMap& targets) const override;

  // An image's tokens for each caption. If the batch holds prime_tokens, those of images, it goes on from their
  // tops.
  at::Tensor Generate(const TensorMap& batch, const Rng& rng, const InferFn& infer) const;
  // Without the cache, each token takes a pass over all before it.
  at::Tensor GenerateWith(const TensorMap& batch, const Noise& noise, const InferFn& infer, bool cached = true) const;

 private:
  at::Tensor Sequence(const at::Tensor& text, const at::Tensor& image_tokens) const;
  at::Tensor Pick(at::Tensor logits, const at::Tensor& uniform) const;

  DalleConfig config_;
};

}  // namespace dalle2
