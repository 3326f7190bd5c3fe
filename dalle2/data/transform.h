// From an encoded image to the pixels that models see.
#pragma once

#include <cstdint>
#include <optional>

#include "absl/status/statusor.h"
#include "dalle2/config/config.pb.h"
#include "dalle2/data/buckets.h"
#include "dalle2/io/image/image.h"

namespace dalle2 {

// The distribution of torchvision's RandomResizedCrop.
Box RandomBox(int width, int height, const DataConfig::RandomCrop& crop, uint64_t seed);

// Writes [size.height, size.width, channels] to `out`, resized with an antialiased bilinear filter as Pillow's.
// With a seed it applies the config's augmentation.
absl::Status FitPicture(const EncodedImage& image, const DataConfig& config, const Bucket& size, int channels,
                        std::optional<uint64_t> seed, uint8_t* out);

// Whether FitPicture mirrors the image.
bool IsFlipped(const DataConfig& config, std::optional<uint64_t> seed);

// Writes [size, size, 3] as CLIP's own preprocessing would: a bicubic resize of the shorter side, and then the centre.
absl::Status FitForClip(const EncodedImage& image, int size, uint8_t* out);

// The whole image, with its shorter side shrunk to `side` if it is longer.
absl::StatusOr<Image> ShrinkPicture(const EncodedImage& image, int side);

}  // namespace dalle2
