// Picture codecs: JPEG (libjpeg-turbo), PNG and WebP, known by their content and never by a file's name.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"

namespace dalle2 {

struct Image {
  int width = 0;
  int height = 0;
  int channels = 0;             // 1 or 3.
  std::vector<uint8_t> pixels;  // [height, width, channels]
};

// Whether the bytes begin like a picture that DecodeImage knows.
bool LooksLikeImage(std::string_view bytes);

// Decodes to RGB. Transparency is laid on white. A picture that is cut short or huge is an error.
absl::StatusOr<Image> DecodeImage(std::string_view bytes);

// Luma with the weights of ITU-R 601, as Pillow's convert("L").
Image ToGrey(const Image& rgb);

std::string EncodeJpeg(const Image& image, int quality);
std::string EncodePng(const Image& image);

}  // namespace dalle2
