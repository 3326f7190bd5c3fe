// From a decoded picture to the square that the model sees.
#pragma once

#include <cstdint>
#include <optional>

#include "dalle2/config/config.pb.h"
#include "dalle2/io/image.h"

namespace dalle2 {

struct Box {
  int left;
  int top;
  int width;
  int height;
};

// The distribution of torchvision's RandomResizedCrop.
Box RandomBox(int width, int height, const DataConfig::RandomCrop& crop, uint64_t seed);

// Writes [image_size, image_size, channels] to `out`, resized with an antialiased bilinear filter as Pillow's.
// With a seed it applies the config's augmentation.
void FitPicture(const Image& image, const DataConfig& config, std::optional<uint64_t> seed, uint8_t* out);

}  // namespace dalle2
