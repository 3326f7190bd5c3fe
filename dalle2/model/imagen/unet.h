// The U-Net of imagen-pytorch 2.1.0, as a list of blocks. It reads
//   noisy               [batch, channels, size, size]
//   time                [batch]
//   text_encodings      [batch, tokens, text_embed_dim]   if cond_on_text; an all-zero token is padding
//   keep_text           [batch], bool                     likewise
//   self_cond           as noisy                          if self_cond
//   lowres              as noisy                          in an upsampler
//   lowres_noise_level  [batch]                           likewise
// and writes `output`, as noisy.
#pragma once

#include "absl/status/statusor.h"
#include "dalle2/config/config.pb.h"
#include "dalle2/nn/network.h"

namespace dalle2 {

// Writes out the defaults and the lists. An error's message starts with the field's name.
absl::Status ResolveImagenUnet(ImagenUnetConfig& unet);

Network BuildImagenUnet(const ImagenConfig& resolved);

}  // namespace dalle2
