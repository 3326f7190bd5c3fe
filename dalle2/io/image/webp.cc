#include <webp/decode.h>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/strip.h"
#include "dalle2/base/status.h"
#include "dalle2/io/image/codec.h"

namespace dalle2 {

absl::StatusOr<PictureHeader> WebpHeader(std::string_view bytes) {
  int width = 0;
  int height = 0;
  if (WebPGetInfo(reinterpret_cast<const uint8_t*>(bytes.data()), bytes.size(), &width, &height) == 0) {
    return BadInput("its WebP header is damaged");
  }
  PictureHeader header = {width, height};
  for (size_t at = 12, size = 0; at + 8 <= bytes.size(); at += 8 + size + size % 2) {
    size = ReadNumber(bytes, at + 4, 4, false);
    if (bytes.substr(at, 4) == "EXIF")
      header.orientation = ExifOrientation(absl::StripPrefix(bytes.substr(at + 8, size), {"Exif\0\0", 6}));
  }
  return header;
}

absl::StatusOr<Image> DecodeWebp(std::string_view bytes, const Crop& crop) {
  int width = 0;
  int height = 0;
  uint8_t* rgba = WebPDecodeRGBA(reinterpret_cast<const uint8_t*>(bytes.data()), bytes.size(), &width, &height);
  const absl::Cleanup release = [rgba] { WebPFree(rgba); };
  if (rgba == nullptr) return BadInput("its WebP data is damaged or animated");
  RowCollector collector(crop);
  for (int y = 0; y < height; ++y) collector.Add(y, rgba + size_t{4} * y * width);
  return std::move(collector).Finish();
}

}  // namespace dalle2
