// What image.cc asks of each image format. Here sizes and boxes are those of the stored image, before any rotation.
#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "dalle2/io/image/image.h"

namespace dalle2 {

struct PictureHeader {
  int64_t width;
  int64_t height;
  int orientation = 1;  // EXIF's, from 1 to 8.
};

// `exif` starts at its TIFF header. Cameras write damaged EXIF now and then, and such an image is taken as upright.
int ExifOrientation(std::string_view exif);

absl::StatusOr<PictureHeader> JpegHeader(std::string_view bytes);
absl::StatusOr<PictureHeader> PngHeader(std::string_view bytes);
absl::StatusOr<PictureHeader> WebpHeader(std::string_view bytes);
absl::StatusOr<PictureHeader> BmpHeader(std::string_view bytes);
absl::StatusOr<PictureHeader> TiffHeader(std::string_view bytes);
absl::StatusOr<PictureHeader> GifHeader(std::string_view bytes);

// What is wanted of an image. A format with no opacity may give RGB all the same.
struct Crop {
  Box box;
  int shrink;    // It may be shrunk by up to this factor.
  int channels;  // 3 or 4.
};

absl::StatusOr<Image> DecodeJpeg(std::string_view bytes, const Crop& crop);
absl::StatusOr<Image> DecodePng(std::string_view bytes, const Crop& crop);
absl::StatusOr<Image> DecodeWebp(std::string_view bytes, const Crop& crop);
absl::StatusOr<Image> DecodeBmp(std::string_view bytes, const Crop& crop);
absl::StatusOr<Image> DecodeTiff(std::string_view bytes, const Crop& crop);
absl::StatusOr<Image> DecodeGif(std::string_view bytes, const Crop& crop);

// The unsigned number in `size` bytes at `offset`. Bytes past the end count as 0.
uint32_t ReadNumber(std::string_view bytes, size_t offset, int size, bool big_endian);

// Takes an image's RGBA rows from the top down and keeps the box. One of over a megapixel is averaged
// in squares, so a huge image is never in memory at its full size.
class RowCollector {
 public:
  explicit RowCollector(const Crop& crop);
  void Add(int y, const uint8_t* rgba);
  Image Finish() && { return std::move(image_); }

 private:
  Box box_;
  int factor_;
  Image image_;
  std::vector<uint32_t> sums_;
};

}  // namespace dalle2
