// diffusers' PixArtTransformer2DModel, with a block for each layer.
//
// It reads "noisy", [batch, in_channels, height, width] with sides that are any multiples of the patch, "time",
// [batch], and "text_encodings", [batch, tokens, caption_channels]. It writes "output", which is like "noisy", with
// twice the channels if the variance is learned.
#pragma once

#include <string>

#include "dalle2/config/config.pb.h"
#include "dalle2/nn/network.h"

namespace dalle2 {

// The pixels on each side of one place of the transformer's input.
inline int64_t StrideOf(const DitConfig& config) { return config.has_latent() ? config.latent().stride() : 1; }

inline int ChannelsOf(const DitConfig& config) {
  if (config.transformer().has_in_channels()) return config.transformer().in_channels();
  return config.has_latent() ? 4 : 3;
}

inline int OutputChannelsOf(const DitConfig& resolved) {
  return ChannelsOf(resolved) * (resolved.diffusion().learned_variance() ? 2 : 1);
}

// The name of a layer's block, from 0, and of the tokens that it writes.
std::string DitLayerName(int64_t index);

// `resolved` is a Dit's config().
Network BuildDitTransformer(const DitConfig& resolved);

}  // namespace dalle2
