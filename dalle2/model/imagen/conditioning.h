// Turns the noise levels and the text into what Imagen's blocks are conditioned on.
#pragma once

#include "dalle2/config/config.pb.h"
#include "dalle2/nn/network.h"

namespace dalle2 {

// Adds the blocks that write `time_cond`, [batch, TimeDim], which scales and shifts every ResNet block, and `tokens`,
// [batch, count, cond_dim], which attention reads.
void AddImagenConditioning(const ImagenConfig& resolved, Network& network);

inline int64_t TimeDim(const ImagenConfig& config) {
  return int64_t{config.unet().dim()} * (config.has_upsampler() ? 8 : 4);
}

}  // namespace dalle2
