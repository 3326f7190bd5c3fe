// Windows bitmaps: palettes of 1 to 8 bits, plain or run-length encoded, and 16, 24 or 32 bits with or without masks.
// The small libraries, stb_image and Leptonica, do not read the run-length encoded ones.

#include <algorithm>
#include <array>
#include <bit>

#include "dalle2/base/status.h"
#include "dalle2/io/image/codec.h"

namespace dalle2 {
namespace {

enum Compression { kPlain = 0, kRuns8 = 1, kRuns4 = 2, kMasks = 3 };

struct Bitmap {
  explicit Bitmap(std::string_view file) : bytes(file), header(Number(14, 4)), old(header == 12) {
    const int64_t signed_height = old ? int64_t{Number(20, 2)} : static_cast<int32_t>(Number(22, 4));
    width = Number(18, old ? 2 : 4);
    height = std::abs(signed_height);
    bottom_up = signed_height > 0;
    bits = static_cast<int>(Number(old ? 24 : 28, 2));
    compression = old ? kPlain : Number(30, 4);
    if (bits == 16) masks = {0x7C00, 0x3E0, 0x1F, 0};
    if (compression == kMasks) masks = {Number(54, 4), Number(58, 4), Number(62, 4), header >= 56 ? Number(66, 4) : 0};
  }

  uint32_t Number(size_t offset, int size) const { return ReadNumber(bytes, offset, size, false); }

  void Paint(uint32_t value, uint8_t* rgba) const {
    if (bits <= 8) value = Number(14 + header + size_t{value} * (old ? 3 : 4), 3);
    for (int c = 0; c < 4; ++c) {
      const int shift = std::countr_zero(masks[c]);
      rgba[c] = masks[c] == 0 ? 255 : uint64_t{(value & masks[c]) >> shift} * 255 / (masks[c] >> shift);
    }
  }

  std::string_view bytes;
  uint32_t header;
  bool old;
  int64_t width;
  int64_t height;
  bool bottom_up;
  int bits;
  uint32_t compression;
  std::array<uint32_t, 4> masks = {0xFF0000, 0xFF00, 0xFF, 0};
};

// One byte for each pixel, or nothing if the data ends before the image does.
std::string ExpandRuns(const Bitmap& bitmap, std::string_view data) {
  std::string pixels(bitmap.width * bitmap.height, '\0');
  int64_t x = 0;
  int64_t y = 0;
  const auto put = [&](uint32_t byte, size_t index) {
    const uint32_t value = bitmap.bits == 8 ? byte : byte >> (index % 2 == 0 ? 4 : 0) & 15;
    if (x < bitmap.width) pixels[y * bitmap.width + x++] = static_cast<char>(value);
  };
  for (size_t at = 0; y < bitmap.height; at += 2) {
    if (at + 2 > data.size()) return "";
    const size_t count = static_cast<uint8_t>(data[at]);
    const size_t code = static_cast<uint8_t>(data[at + 1]);
    for (size_t i = 0; i < count; ++i) put(code, i);
    if (count > 0) continue;
    if (code == 1) break;
    if (code == 0) {
      x = 0;
      ++y;
    } else if (code == 2) {
      x += ReadNumber(data, at + 2, 1, false);
      y += ReadNumber(data, at + 3, 1, false);
      at += 2;
    } else {
      for (size_t i = 0; i < code; ++i) put(ReadNumber(data, at + 2 + i * bitmap.bits / 8, 1, false), i);
      at += (code * bitmap.bits + 15) / 16 * 2;
    }
  }
  return pixels;
}

}  // namespace

absl::StatusOr<PictureHeader> BmpHeader(std::string_view bytes) {
  const Bitmap bitmap(bytes);
  const bool runs =
      (bitmap.compression == kRuns8 && bitmap.bits == 8) || (bitmap.compression == kRuns4 && bitmap.bits == 4);
  const bool plain = bitmap.compression == kPlain || (bitmap.compression == kMasks && bitmap.bits >= 16);
  if (!runs && (!plain || std::ranges::count(std::array{1, 2, 4, 8, 16, 24, 32}, bitmap.bits) == 0)) {
    return BadInput("it is a BMP of an unknown kind");
  }
  return PictureHeader{bitmap.width, bitmap.height};
}

absl::StatusOr<Image> DecodeBmp(std::string_view bytes, const Crop& crop) {
  const Bitmap bitmap(bytes);
  std::string_view data = bytes.substr(std::min<size_t>(bitmap.Number(10, 4), bytes.size()));
  int bits = bitmap.bits;
  int64_t stride = (bitmap.width * bits + 31) / 32 * 4;
  std::string expanded;
  if (bitmap.compression == kRuns8 || bitmap.compression == kRuns4) {
    data = expanded = ExpandRuns(bitmap, data);
    bits = 8;
    stride = bitmap.width;
  }
  if (std::ssize(data) < stride * (bitmap.height - 1) + (bitmap.width * bits + 7) / 8)
    return BadInput("its BMP data is cut short");
  RowCollector collector(crop);
  std::vector<uint8_t> rgba(4 * bitmap.width);
  for (int y = crop.box.top; y < crop.box.top + crop.box.height; ++y) {
    const int64_t row = stride * (bitmap.bottom_up ? bitmap.height - 1 - y : y);
    for (int64_t x = crop.box.left; x < crop.box.left + crop.box.width; ++x) {
      const uint32_t value = ReadNumber(data, row + x * bits / 8, (bits + 7) / 8, false);
      bitmap.Paint(bits >= 8 ? value : value >> (8 - bits - x * bits % 8) & ((1 << bits) - 1), &rgba[4 * x]);
    }
    collector.Add(y, rgba.data());
  }
  return std::move(collector).Finish();
}

}  // namespace dalle2
