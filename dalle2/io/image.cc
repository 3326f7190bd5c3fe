#include "dalle2/io/image.h"

#include <png.h>
#include <turbojpeg.h>
#include <webp/decode.h>

#include <algorithm>
#include <array>
#include <memory>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/match.h"
#include "dalle2/base/logging.h"
#include "dalle2/base/status.h"

namespace dalle2 {
namespace {

// A header can claim any size. This many pixels take 400 MB to decode.
constexpr int64_t kMostPixels = 100'000'000;

bool IsJpeg(std::string_view bytes) { return bytes.starts_with("\xFF\xD8\xFF"); }
bool IsPng(std::string_view bytes) { return bytes.starts_with("\x89PNG"); }
bool IsWebp(std::string_view bytes) {
  return bytes.size() >= 12 && bytes.starts_with("RIFF") && bytes.substr(8, 4) == "WEBP";
}

const uint8_t* Data(std::string_view bytes) { return reinterpret_cast<const uint8_t*>(bytes.data()); }

absl::StatusOr<Image> Allocate(int64_t width, int64_t height, int channels) {
  if (width < 1 || height < 1 || width * height > kMostPixels) {
    return BadInput("it claims ", width, "x", height, " pixels, and the limit is 100 million");
  }
  return Image{static_cast<int>(width), static_cast<int>(height), channels,
               std::vector<uint8_t>(width * height * channels)};
}

// Drops the fourth channel, after `combine` has had each of the others with it.
template <typename Combine>
Image FoldFourthChannel(Image image, Combine combine) {
  const size_t count = image.pixels.size() / 4;
  for (size_t i = 0; i < count; ++i) {
    const int fourth = image.pixels[4 * i + 3];
    for (int c = 0; c < 3; ++c) image.pixels[3 * i + c] = combine(image.pixels[4 * i + c], fourth);
  }
  image.pixels.resize(3 * count);
  image.channels = 3;
  return image;
}

uint8_t OnWhite(int colour, int alpha) { return (colour * alpha + 255 * (255 - alpha) + 127) / 255; }

// Adobe's CMYK, which is all that occurs, stores 255 for no ink.
uint8_t WithBlackInk(int colour, int black) { return (colour * black + 127) / 255; }

// Many sound files draw one of these warnings. libjpeg reports only the first, so it may hide a cut: hence the look
// for an end marker after the last scan.
bool IsHarmless(std::string_view warning, std::string_view jpeg) {
  const size_t end_marker = jpeg.rfind("\xFF\xD9");
  if (end_marker == std::string_view::npos || end_marker < jpeg.rfind("\xFF\xDA")) return false;
  return std::ranges::any_of(std::array{"extraneous bytes", "JFIF revision", "Invalid SOS parameters", "Adobe color"},
                             [&](const char* known) { return absl::StrContains(warning, known); });
}

absl::StatusOr<Image> DecodeJpeg(std::string_view bytes) {
  const std::unique_ptr<void, decltype(&tj3Destroy)> owner(tj3Init(TJINIT_DECOMPRESS), tj3Destroy);
  tjhandle codec = owner.get();
  const auto check = [&](int result) {
    const std::string_view text = tj3GetErrorStr(codec);
    return result == 0 || IsHarmless(text, bytes) ? absl::OkStatus()
                                                  : BadInput("its JPEG data is damaged (", text, ")");
  };
  tj3Set(codec, TJPARAM_SCANLIMIT, 500);
  RETURN_IF_ERROR(check(tj3DecompressHeader(codec, Data(bytes), bytes.size())));
  const int space = tj3Get(codec, TJPARAM_COLORSPACE);
  const bool inks = space == TJCS_CMYK || space == TJCS_YCCK;
  ASSIGN_OR_RETURN(Image image,
                   Allocate(tj3Get(codec, TJPARAM_JPEGWIDTH), tj3Get(codec, TJPARAM_JPEGHEIGHT), inks ? 4 : 3));
  RETURN_IF_ERROR(
      check(tj3Decompress8(codec, Data(bytes), bytes.size(), image.pixels.data(), 0, inks ? TJPF_CMYK : TJPF_RGB)));
  if (inks) return FoldFourthChannel(std::move(image), WithBlackInk);
  return image;
}

absl::StatusOr<Image> DecodePng(std::string_view bytes) {
  png_image png{.version = PNG_IMAGE_VERSION};
  const absl::Cleanup free_png = [&png] { png_image_free(&png); };
  const auto damaged = [&png] { return BadInput("its PNG data is damaged (", png.message, ")"); };
  if (png_image_begin_read_from_memory(&png, bytes.data(), bytes.size()) == 0) return damaged();
  png.format = PNG_FORMAT_RGBA;
  png.flags |= PNG_IMAGE_FLAG_16BIT_sRGB;
  ASSIGN_OR_RETURN(Image image, Allocate(png.width, png.height, 4));
  if (png_image_finish_read(&png, nullptr, image.pixels.data(), 0, nullptr) == 0) return damaged();
  return FoldFourthChannel(std::move(image), OnWhite);
}

absl::StatusOr<Image> DecodeWebp(std::string_view bytes) {
  int width = 0;
  int height = 0;
  if (WebPGetInfo(Data(bytes), bytes.size(), &width, &height) == 0) return BadInput("its WebP header is damaged");
  ASSIGN_OR_RETURN(Image image, Allocate(width, height, 4));
  if (WebPDecodeRGBAInto(Data(bytes), bytes.size(), image.pixels.data(), image.pixels.size(), 4 * width) == nullptr) {
    return BadInput("its WebP data is damaged or animated");
  }
  return FoldFourthChannel(std::move(image), OnWhite);
}

}  // namespace

bool LooksLikeImage(std::string_view bytes) { return IsJpeg(bytes) || IsPng(bytes) || IsWebp(bytes); }

absl::StatusOr<Image> DecodeImage(std::string_view bytes) {
  if (IsJpeg(bytes)) return DecodeJpeg(bytes);
  if (IsPng(bytes)) return DecodePng(bytes);
  if (IsWebp(bytes)) return DecodeWebp(bytes);
  return BadInput("it is not a JPEG, PNG or WebP picture");
}

Image ToGrey(const Image& rgb) {
  Image grey{rgb.width, rgb.height, 1, std::vector<uint8_t>(rgb.pixels.size() / 3)};
  for (size_t i = 0; i < grey.pixels.size(); ++i) {
    const uint8_t* pixel = &rgb.pixels[3 * i];
    grey.pixels[i] = (299 * pixel[0] + 587 * pixel[1] + 114 * pixel[2] + 500) / 1000;
  }
  return grey;
}

std::string EncodeJpeg(const Image& image, int quality) {
  const std::unique_ptr<void, decltype(&tj3Destroy)> codec(tj3Init(TJINIT_COMPRESS), tj3Destroy);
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

std::string EncodePng(const Image& image) {
  png_image png{.version = PNG_IMAGE_VERSION};
  png.width = image.width;
  png.height = image.height;
  png.format = image.channels == 1 ? PNG_FORMAT_GRAY : PNG_FORMAT_RGB;
  png_alloc_size_t size = PNG_IMAGE_PNG_SIZE_MAX(png);
  std::string bytes(size, '\0');
  CHECK(png_image_write_to_memory(&png, bytes.data(), &size, 0, image.pixels.data(), 0, nullptr)) << png.message;
  bytes.resize(size);
  return bytes;
}

}  // namespace dalle2
