// Turns the timestep, the image embedding and the text into what the U-Net's blocks are conditioned on.
#pragma once

#include "dalle2/base/torch.h"
#include "dalle2/config/config.pb.h"
#include "dalle2/nn/layers.h"
#include "dalle2/nn/module.h"

namespace dalle2 {

class Conditioning : public Module {
 public:
  // See unet.h. Those that the config does not use stay undefined.
  struct Inputs {
    at::Tensor time;
    at::Tensor lowres_noise_level;
    at::Tensor image_embed;
    at::Tensor keep_image;
    at::Tensor text_encodings;
    at::Tensor keep_text;
  };
  struct Outputs {
    at::Tensor time;        // [batch, 4 * dim]: scales and shifts every ResNet block.
    at::Tensor mid_tokens;  // [batch, tokens, cond_dim]: time, image and text, for the two middle blocks.
    at::Tensor tokens;      // The same without the text, for the levels below the first. Undefined if there are none.
  };

  explicit Conditioning(const UnetConfig& resolved);
  Outputs Forward(const Inputs& in) const;

 private:
  at::Tensor ImageTokens(const Inputs& in) const;
  at::Tensor TextTokens(const Inputs& in) const;

  int64_t dim_;
  int64_t cond_dim_;
  const Linear* time_hidden_;
  const Linear* time_tokens_;
  const Linear* time_out_;
  const LayerNorm* mid_norm_;
  const LayerNorm* norm_ = nullptr;
  const Linear* noise_hidden_ = nullptr;
  const Linear* noise_out_ = nullptr;
  const Linear* image_hidden_ = nullptr;
  const Linear* image_tokens_ = nullptr;
  const Linear* text_tokens_ = nullptr;
  // What stands in for a condition that is dropped, and for padding.
  const at::Tensor* null_image_hidden_ = nullptr;
  const at::Tensor* null_image_tokens_ = nullptr;
  const at::Tensor* null_text_tokens_ = nullptr;
};

}  // namespace dalle2
