// Image codecs: JPEG (libjpeg-turbo), PNG, WebP, BMP, TIFF and GIF, known by their content and never by a file's name.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"

namespace dalle2 {

struct Image {
  int width = 0;
  int height = 0;
  int channels = 0;             // 1, 3 or 4.
  std::vector<uint8_t> pixels;  // [height, width, channels]
};

struct Box {
  int left;
  int top;
  int width;
  int height;
};

struct Crop;

inline constexpr int64_t kUsualMostPixels = 100'000'000;

// The usual extension, such as "jpg", of an image that begins like these bytes. "" if none that can be decoded does.
std::string_view ImageFormatOf(std::string_view bytes);

// An image whose header has been read. Sizes and boxes are those of the upright image, after its EXIF rotation.
class EncodedImage {
 public:
  // A header can claim any size, so one of over `most_pixels` is an error. `bytes` must outlive the result.
  static absl::StatusOr<EncodedImage> Open(std::string_view bytes, int64_t most_pixels = kUsualMostPixels);

  int width() const { return orientation_ > 4 ? stored_height_ : stored_width_; }
  int height() const { return orientation_ > 4 ? stored_width_ : stored_height_; }
  std::string_view format() const { return format_; }  // Its usual extension, such as "jpg".

  // The pixels of `box` in RGB, with transparency laid on white, or in RGBA. Where it saves work they come shrunk, but
  // their shorter side never to less than `least_side`. An image that is cut short is an error.
  absl::StatusOr<Image> Decode(Box box, int least_side, bool with_alpha = false) const;

 private:
  EncodedImage() = default;

  std::string_view bytes_;
  std::string_view format_;
  absl::StatusOr<Image> (*decode_)(std::string_view, const Crop&) = nullptr;
  int stored_width_ = 0;
  int stored_height_ = 0;
  int orientation_ = 1;
};

// All of it, at full size.
absl::StatusOr<Image> DecodeImage(std::string_view bytes);

// Luma with the weights of ITU-R 601, as Pillow's convert("L").
Image ToGrey(const Image& rgb);

// The note of that name which EncodePng wrote, or "".
std::string_view PngNote(std::string_view bytes, std::string_view name);

std::string EncodeJpeg(const Image& image, int quality);
// `notes` become iTXt chunks, and must be UTF-8.
std::string EncodePng(const Image& image, const std::map<std::string, std::string>& notes = {});

}  // namespace dalle2
