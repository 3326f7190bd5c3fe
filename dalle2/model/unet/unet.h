// The U-Net of DALLE2-pytorch 1.15.6, as a list of blocks.
//
// It reads
//   noisy               [batch, channels, size, size]
//   time                [batch]
//   image_embed         [batch, image_embed_dim]          if image_embed_dim > 0
//   keep_image          [batch], bool                     likewise; false puts the learned null in its place
//   text_encodings      [batch, tokens, text_embed_dim]   if cond_on_text_encodings
//   keep_text           [batch], bool                     likewise
//   self_cond           as noisy                          if self_cond
//   lowres              as noisy                          if lowres_cond
//   lowres_noise_level  [batch]                           if lowres_noise_cond
// and writes
//   output              [batch, channels_out, size, size]
#pragma once

#include "dalle2/config/config.pb.h"
#include "dalle2/nn/network.h"

namespace dalle2 {

// `resolved` comes from ResolveUnet.
Network BuildUnet(const UnetConfig& resolved);

}  // namespace dalle2
