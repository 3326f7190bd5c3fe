#include "dalle2/io/image/image.h"

#include <algorithm>
#include <array>

#include "dalle2/base/status.h"
#include "dalle2/base/strings.h"
#include "dalle2/io/formats/file_kind.h"
#include "dalle2/io/image/codec.h"

namespace dalle2 {
namespace {

struct Codec {
  std::string_view format;
  bool (*matches)(std::string_view);
  absl::StatusOr<PictureHeader> (*header)(std::string_view);
  absl::StatusOr<Image> (*decode)(std::string_view, const Crop&);
};

bool IsTiff(std::string_view bytes) {
  const bool big_endian = bytes.starts_with("MM");
  const uint32_t version = ReadNumber(bytes, 2, 2, big_endian);
  return (big_endian || bytes.starts_with("II")) && (version == 42 || version == 43);
}

constexpr std::array kCodecs = {
    Codec{"jpg", [](std::string_view bytes) { return bytes.starts_with("\xFF\xD8\xFF"); }, JpegHeader, DecodeJpeg},
    Codec{"png", [](std::string_view bytes) { return bytes.starts_with("\x89PNG"); }, PngHeader, DecodePng},
    Codec{"webp",
          [](std::string_view bytes) {
            return bytes.size() >= 12 && bytes.starts_with("RIFF") && bytes.substr(8, 4) == "WEBP";
          },
          WebpHeader, DecodeWebp},
    Codec{"bmp",
          [](std::string_view bytes) {
            return bytes.size() >= 26 && bytes.starts_with("BM") && ReadNumber(bytes, 14, 4, false) <= 124;
          },
          BmpHeader, DecodeBmp},
    Codec{"tiff", IsTiff, TiffHeader, DecodeTiff},
    Codec{"gif", [](std::string_view bytes) { return bytes.starts_with("GIF8"); }, GifHeader, DecodeGif},
};

// An upright image is the stored one mirrored along these axes, and then transposed if the orientation is over 4.
bool MirrorsX(int orientation) { return orientation == 2 || orientation == 3 || orientation >= 7; }
bool MirrorsY(int orientation) { return orientation == 3 || orientation == 4 || orientation == 6 || orientation == 7; }

Image Upright(const Image& stored, int orientation) {
  const bool turns = orientation > 4;
  Image image = {turns ? stored.height : stored.width, turns ? stored.width : stored.height, stored.channels,
                 std::vector<uint8_t>(stored.pixels.size())};
  const uint8_t* pixel = stored.pixels.data();
  for (int64_t row = 0; row < stored.height; ++row) {
    for (int64_t column = 0; column < stored.width; ++column, pixel += stored.channels) {
      const int64_t x = MirrorsX(orientation) ? stored.width - 1 - column : column;
      const int64_t y = MirrorsY(orientation) ? stored.height - 1 - row : row;
      std::copy_n(pixel, stored.channels,
                  &image.pixels[stored.channels * (turns ? x * image.width + y : y * image.width + x)]);
    }
  }
  return image;
}

Image Opaque(const Image& rgb) {
  Image rgba = {rgb.width, rgb.height, 4, std::vector<uint8_t>(rgb.pixels.size() / 3 * 4, 255)};
  for (size_t i = 0; i < rgb.pixels.size(); ++i) rgba.pixels[i + i / 3] = rgb.pixels[i];
  return rgba;
}

}  // namespace

int ExifOrientation(std::string_view exif) {
  constexpr uint32_t kTag = 0x112;
  const bool big = exif.starts_with("MM");
  const size_t directory = ReadNumber(exif, 4, 4, big);
  const size_t end = std::min(exif.size(), directory + 2 + 12 * size_t{ReadNumber(exif, directory, 2, big)});
  for (size_t entry = directory + 2; entry < end; entry += 12) {
    const uint32_t value = ReadNumber(exif, entry + 8, 2, big);
    if (ReadNumber(exif, entry, 2, big) == kTag && value >= 1 && value <= 8) return static_cast<int>(value);
  }
  return 1;
}

uint32_t ReadNumber(std::string_view bytes, size_t offset, int size, bool big_endian) {
  uint32_t value = 0;
  for (int i = 0; i < size && offset + i < bytes.size(); ++i) {
    value |= uint32_t{static_cast<uint8_t>(bytes[offset + i])} << (8 * (big_endian ? size - 1 - i : i));
  }
  return value;
}

// A square average is a poor filter, so it leaves the last factor of 3 to a good one.
RowCollector::RowCollector(const Crop& crop)
    : box_(crop.box), factor_(int64_t{box_.width} * box_.height < (1 << 20) ? 1 : std::clamp(crop.shrink / 3, 1, 256)) {
  image_ = {box_.width / factor_, box_.height / factor_, crop.channels, {}};
  sums_.resize(static_cast<size_t>(crop.channels) * image_.width);
  image_.pixels.reserve(sums_.size() * image_.height);
}

void RowCollector::Add(int y, const uint8_t* rgba) {
  y -= box_.top;
  if (y < 0 || y >= image_.height * factor_) return;
  rgba += size_t{4} * box_.left;
  for (size_t x = 0; image_.channels == 3 && x < sums_.size(); x += 3) {
    for (int i = 0; i < factor_; ++i, rgba += 4) {
      for (int c = 0; c < 3; ++c) sums_[x + c] += 255 * 255 - (255 - rgba[c]) * rgba[3];
    }
  }
  for (size_t x = 0; image_.channels == 4 && x < sums_.size(); x += 4) {
    for (int i = 0; i < 4 * factor_; ++i) sums_[x + i % 4] += 255 * *rgba++;
  }
  if (y % factor_ != factor_ - 1) return;
  const float scale = 1.0F / static_cast<float>(255 * factor_ * factor_);
  const size_t start = image_.pixels.size();
  image_.pixels.resize(start + sums_.size());
  std::ranges::transform(sums_, &image_.pixels[start], [scale](uint32_t sum) {
    // NOLINTNEXTLINE(bugprone-incorrect-roundings): nothing is negative, and lround would not be vectorised.
    return static_cast<uint8_t>(static_cast<float>(sum) * scale + 0.5F);
  });
  std::ranges::fill(sums_, 0);
}

std::string_view ImageFormatOf(std::string_view bytes) {
  const auto* codec = std::ranges::find_if(kCodecs, [&](const Codec& one) { return one.matches(bytes); });
  return codec == kCodecs.end() ? "" : codec->format;
}

absl::StatusOr<EncodedImage> EncodedImage::Open(std::string_view bytes, int64_t most_pixels) {
  const auto* codec = std::ranges::find_if(kCodecs, [&](const Codec& one) { return one.matches(bytes); });
  if (codec == kCodecs.end()) {
    if (bytes.empty()) return BadInput("it is empty");
    const std::string_view kind = KindOfFile(bytes);
    return BadInput("it is ", kind, kind.empty() ? "" : ", and ", "not a JPEG, PNG, WebP, BMP, TIFF or GIF image");
  }
  ASSIGN_OR_RETURN(const PictureHeader header, codec->header(bytes));
  constexpr int64_t kLongestSide = 1'000'000;
  if (std::min(header.width, header.height) < 1 || std::max(header.width, header.height) > kLongestSide ||
      header.width * header.height > most_pixels) {
    return absl::OutOfRangeError(absl::StrCat("it claims ", header.width, "x", header.height,
                                              " pixels, and the limit is ", WithCommas(most_pixels)));
  }
  EncodedImage image;
  image.bytes_ = bytes;
  image.format_ = codec->format;
  image.decode_ = codec->decode;
  image.stored_width_ = static_cast<int>(header.width);
  image.stored_height_ = static_cast<int>(header.height);
  image.orientation_ = header.orientation;
  return image;
}

absl::StatusOr<Image> EncodedImage::Decode(Box box, int least_side, bool with_alpha) const {
  if (orientation_ > 4) box = {box.top, box.left, box.height, box.width};
  if (MirrorsX(orientation_)) box.left = stored_width_ - box.left - box.width;
  if (MirrorsY(orientation_)) box.top = stored_height_ - box.top - box.height;
  const int most_shrink = std::max(std::min(box.width, box.height) / least_side, 1);
ASSIGN_OR_RETURN(Image stored, decode_(bytes_, {box, most_shrink, with_alpha ? 4 : 3}));
  if (with_alpha && stored.channels == 3) stored = Opaque(stored);
  if (orientation_ == 1) return stored;
  return Upright(stored, orientation_);
}

absl::StatusOr<Image> DecodeImage(std::string_view bytes) {
  ASSIGN_OR_RETURN(const EncodedImage image, EncodedImage::Open(bytes));
  return image.Decode({0, 0, image.width(), image.height()}, image.width());
}

Image ToGrey(const Image& rgb) {
  Image grey{rgb.width, rgb.height, 1, std::vector<uint8_t>(rgb.pixels.size() / 3)};
  for (size_t i = 0; i < grey.pixels.size(); ++i) {
    const uint8_t* pixel = &rgb.pixels[3 * i];
    grey.pixels[i] = (299 * pixel[0] + 587 * pixel[1] + 114 * pixel[2] + 500) / 1000;
  }
  return grey;
}

}  // namespace dalle2
