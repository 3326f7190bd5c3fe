#include <turbojpeg.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <memory>
#include <numeric>

#include "absl/strings/match.h"
#include "dalle2/base/logging.h"
#include "dalle2/base/status.h"
#include "dalle2/io/image/codec.h"

namespace dalle2 {
namespace {

using Handle = std::unique_ptr<void, decltype(&tj3Destroy)>;

// A crop stops before the data's end, so libjpeg may not notice a cut.
bool HasEnd(std::string_view jpeg) {
  const size_t end_marker = jpeg.rfind("\xFF\xD9");
  // One before the last scan is a thumbnail's. What follows a true end is short, or is a camera's own data.
  const size_t later_scan = jpeg.find("\xFF\xDA", end_marker);
  return end_marker != std::string_view::npos && (later_scan == std::string_view::npos || end_marker > 65536);
}

// Many sound files draw one of these warnings.
bool IsHarmless(std::string_view warning) {
  return std::ranges::any_of(std::array{"extraneous bytes", "JFIF revision", "Invalid SOS parameters", "Adobe color"},
                             [&](const char* known) { return absl::StrContains(warning, known); });
}

absl::Status Check(tjhandle codec, int result) {
  if (result == 0) return absl::OkStatus();
  const std::string_view text = tj3GetErrorStr(codec);
  return IsHarmless(text) ? absl::OkStatus() : BadInput("its JPEG data is damaged (", text, ")");
}

// Whether a baseline JPEG defines the two quantisation tables and four Huffman tables of a usual colour image before
// its only scan, and no others.
bool HasUsualTables(std::string_view jpeg) {
  uint64_t defined = 0;
  size_t at = 2;
  for (; at + 4 <= jpeg.size() && jpeg[at] == '\xFF' && jpeg[at + 1] != '\xDA';
       at += 2 + ReadNumber(jpeg, at + 2, 2, true)) {
    const auto marker = static_cast<uint8_t>(jpeg[at + 1]);
    if (marker < 0xE0 && marker != 0xC0 && marker != 0xC4 && marker != 0xDB) return false;
    const std::string_view body = jpeg.substr(at + 4, ReadNumber(jpeg, at + 2, 2, true) - 2);
    for (size_t table = 0; (marker == 0xC4 || marker == 0xDB) && table < body.size();) {
      defined |= uint64_t{1} << ((body[table] & 31) + (marker == 0xDB ? 32 : 0));
      const std::string_view counts = body.substr(table + 1, 16);
      table += marker == 0xDB
                   ? 65
                   : std::accumulate(counts.begin(), counts.end(), 17, [](int sum, uint8_t n) { return sum + n; });
    }
  }
  return defined == 0x3'0003'0003 && jpeg.substr(std::min(at, jpeg.size())).starts_with({"\xFF\xDA\0\x0C\x03", 5});
}

// Rounds the box's edges to the pixels of an image that is `factor` times smaller.
Box Shrunk(const Box& box, int factor) {
  const auto scaled = [factor](int edge) { return (edge + factor / 2) / factor; };
  const int left = scaled(box.left);
  const int top = scaled(box.top);
  return {left, top, scaled(box.left + box.width) - left, scaled(box.top + box.height) - top};
}

}  // namespace

absl::StatusOr<PictureHeader> JpegHeader(std::string_view bytes) {
  constexpr std::string_view kExif("Exif\0\0", 6);
  std::string_view exif;
  for (size_t at = bytes.find('\xFF', 2); at != std::string_view::npos && at + 9 <= bytes.size();
       at = bytes.find('\xFF', at)) {
    const auto marker = static_cast<uint8_t>(bytes[at + 1]);
    if (marker == 0xFF || marker < 0xC0 || (marker >= 0xD0 && marker <= 0xD8)) {  // These have no length.
      ++at;
      continue;
    }
    const size_t length = ReadNumber(bytes, at + 2, 2, true);
    if (marker <= 0xCF && marker != 0xC4 && marker != 0xC8 && marker != 0xCC) {
      return PictureHeader{ReadNumber(bytes, at + 7, 2, true), ReadNumber(bytes, at + 5, 2, true),
                           ExifOrientation(exif)};
    }
    if (const std::string_view body = bytes.substr(at + 4, length);
        marker == 0xE1 && body.starts_with(kExif) && exif.empty()) {
      exif = body.substr(kExif.size());
    }
    at += 2 + length;
  }
  return BadInput("its JPEG data is cut short");
}

absl::StatusOr<Image> DecodeJpeg(std::string_view bytes, const Crop& crop) {
  const Box& box = crop.box;
  const int shrink = crop.shrink;
  if (!HasEnd(bytes)) return BadInput("its JPEG data is cut short");
  // A new decoder asks the processor what it can do, which is slow in a virtual machine. One that is used again still
  // has the last image's tables, so it goes only to an image that replaces them all.
  static thread_local Handle spare(nullptr, tj3Destroy);
  const bool usual = HasUsualTables(bytes);
  Handle owner = usual && spare != nullptr ? std::move(spare) : Handle(tj3Init(TJINIT_DECOMPRESS), tj3Destroy);
  tjhandle codec = owner.get();
  const auto* data = reinterpret_cast<const uint8_t*>(bytes.data());
  tj3Set(codec, TJPARAM_SCANLIMIT, 500);
  tj3Set(codec, TJPARAM_SAVEMARKERS, 0);  // Colour profiles are not used, so a faulty one does no harm.
  tj3SetCroppingRegion(codec, TJUNCROPPED);
  RETURN_IF_ERROR(Check(codec, tj3DecompressHeader(codec, data, bytes.size())));
  const int width = tj3Get(codec, TJPARAM_JPEGWIDTH);
  const int height = tj3Get(codec, TJPARAM_JPEGHEIGHT);
  if (box.left + box.width > width || box.top + box.height > height) return BadInput("its JPEG header is damaged");
  const int space = tj3Get(codec, TJPARAM_COLORSPACE);
  const int channels = space == TJCS_CMYK || space == TJCS_YCCK ? 4 : 3;

  // A smaller inverse DCT averages squares, so it leaves the last factor of 1.5 or more to a good filter.
  const bool lossless = tj3Get(codec, TJPARAM_LOSSLESS) != 0;
  const int factor =
      lossless ? 1 : static_cast<int>(std::bit_floor(static_cast<unsigned>(std::clamp(shrink * 2 / 3, 1, 8))));
  const Box wanted = Shrunk(box, factor);
  tjregion region = {0, 0, (width + factor - 1) / factor, (height + factor - 1) / factor};
  RETURN_IF_ERROR(Check(codec, tj3SetScalingFactor(codec, {1, factor})));
  if (const int sampling = tj3Get(codec, TJPARAM_SUBSAMP); sampling != TJSAMP_UNKNOWN && !lossless) {
    // A crop starts at a block. The margin gives the box's edge the neighbours that chroma is interpolated from.
    const int block = tjMCUWidth[sampling] / factor;
    const int left = std::max(wanted.left - 2, 0) / block * block;
    region = {left, wanted.top, std::min(wanted.left + wanted.width + 2, region.w) - left, wanted.height};
    RETURN_IF_ERROR(Check(codec, tj3SetCroppingRegion(codec, region)));
  }
  std::vector<uint8_t> pixels(static_cast<size_t>(channels) * region.w * region.h);
  const int result = tj3Decompress8(codec, data, bytes.size(), pixels.data(), 0, channels == 4 ? TJPF_CMYK : TJPF_RGB);
  RETURN_IF_ERROR(Check(codec, result));
  if (usual && result == 0) spare = std::move(owner);

  // The box moves to the front of the same memory.
  uint8_t* out = pixels.data();
  for (int64_t y = wanted.top - region.y, end = y + wanted.height; y < end; ++y) {
    const uint8_t* in = &pixels[channels * (y * region.w + wanted.left - region.x)];
    if (channels == 3) std::memmove(out, in, size_t{3} * wanted.width);
    // Adobe's CMYK, which is all that occurs, stores 255 for no ink.
    for (int x = 0; channels == 4 && x < wanted.width; ++x) {
      const int black = in[4 * x + 3];
      for (int c = 0; c < 3; ++c) out[3 * x + c] = (in[4 * x + c] * black + 127) / 255;
    }
    out += size_t{3} * wanted.width;
  }
  pixels.resize(out - pixels.data());
  return Image{wanted.width, wanted.height, 3, std::move(pixels)};
}

std::string EncodeJpeg(const Image& image, int quality) {
  const Handle codec(tj3Init(TJINIT_COMPRESS), tj3Destroy);
  const bool grey = image.channels == 1;
  tj3Set(codec.get(), TJPARAM_QUALITY, quality);
  tj3Set(codec.get(), TJPARAM_SUBSAMP, grey ? TJSAMP_GRAY : TJSAMP_444);
  uint8_t* data = nullptr;
  size_t size = 0;
  const int format = grey ? TJPF_GRAY : TJPF_RGB;
  CHECK_EQ(tj3Compress8(codec.get(), image.pixels.data(), image.width, 0, image.height, format, &data, &size), 0)
      << tj3GetErrorStr(codec.get());
  std::string bytes(reinterpret_cast<const char*>(data), size);
  tj3Free(data);
  return bytes;
}

}  // namespace dalle2
