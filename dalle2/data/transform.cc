#include "dalle2/data/transform.h"

#include <cmath>

#include "dalle2/base/hash.h"
#include "dalle2/base/status.h"
#include "dalle2/base/torch.h"

namespace dalle2 {
namespace {

int Round(double value) { return static_cast<int>(std::lround(std::min(value, 1e9))); }

Box Centred(int width, int height, int in_width, int in_height) {
  return {(in_width - width) / 2, (in_height - height) / 2, width, height};
}

// The largest box in the image's centre that has the aspect ratio of `size`.
Box LargestBox(int width, int height, const Bucket& size) {
  return Centred(std::clamp(Round(height * size.aspect_ratio()), 1, width),
                 std::clamp(Round(width / size.aspect_ratio()), 1, height), width, height);
}

// A box of that aspect ratio anywhere in the image. The crop's scales are shares of the largest one's area.
Box RandomBoxLike(int width, int height, const Bucket& size, const DataConfig::RandomCrop& crop, uint64_t seed) {
  const auto uniform = [&](std::string_view purpose) { return UnitInterval(Hash(seed, purpose)); };
  const double area = std::lerp(std::min(crop.min_scale(), 1.0), std::min(crop.max_scale(), 1.0), uniform("area"));
  const Box largest = LargestBox(width, height, size);
  const int w = std::max(Round(largest.width * std::sqrt(area)), 1);
  const int h = std::clamp(Round(w / size.aspect_ratio()), 1, height);
  const auto left = static_cast<int>(uniform("left") * (width - w + 1));
  const auto top = static_cast<int>(uniform("top") * (height - h + 1));
  return {left, top, w, h};
}

// [1, channels, height, width], over channels-last memory.
at::Tensor View(const uint8_t* pixels, int64_t width, int64_t height, int64_t channels) {
  return at::from_blob(const_cast<uint8_t*>(pixels), {1, channels, height, width},
                       {height * width * channels, 1, width * channels, channels}, at::kByte);
}

// Into an image that is `width` wide.
void Copy(const at::Tensor& pixels, uint8_t* out, int64_t width) {
  const at::Tensor dense = pixels.contiguous(at::MemoryFormat::ChannelsLast);
  const int64_t row = dense.size(3) * dense.size(1);
  for (int64_t y = 0; y < dense.size(2); ++y)
    std::copy_n(dense.data_ptr<uint8_t>() + y * row, row, out + y * width * dense.size(1));
}

// It may be a view of `image`.
at::Tensor Resized(const Image& image, int width, int height, bool cubic) {
  at::Tensor pixels = View(image.pixels.data(), image.width, image.height, image.channels);
  if (image.width == width && image.height == height) return pixels;
  return cubic ? at::_upsample_bicubic2d_aa(pixels, {height, width}, false)
               : at::_upsample_bilinear2d_aa(pixels, {height, width}, false);
}

}  // namespace

Box RandomBox(int width, int height, const DataConfig::RandomCrop& crop, uint64_t seed) {
  uint64_t draws = 0;
  const auto uniform = [&](double low, double high) { return std::lerp(low, high, UnitInterval(Hash(seed, draws++))); };
  for (int attempt = 0; attempt < 10; ++attempt) {
    const double area = uniform(crop.min_scale(), crop.max_scale()) * width * height;
    const double ratio = std::exp(uniform(std::log(crop.min_ratio()), std::log(crop.max_ratio())));
    const int w = Round(std::sqrt(area * ratio));
    const int h = Round(std::sqrt(area / ratio));
    if (w < 1 || w > width || h < 1 || h > height) continue;
    const auto left = static_cast<int>(uniform(0, width - w + 1));
    return {left, static_cast<int>(uniform(0, height - h + 1)), w, h};
  }
  return Centred(std::clamp(Round(height * crop.max_ratio()), 1, width),
                 std::clamp(Round(width / crop.min_ratio()), 1, height), width, height);
}

absl::Status FitPicture(const EncodedImage& image, const DataConfig& config, const Bucket& size, int channels,
                        std::optional<uint64_t> seed, uint8_t* out) {
  Box from = {0, 0, image.width(), image.height()};
  Box to = {0, 0, size.width, size.height};
  if (seed && config.has_random_crop() && config.has_buckets()) {
    from = RandomBoxLike(from.width, from.height, size, config.random_crop(), Hash(*seed, "crop"));
  } else if (seed && config.has_random_crop()) {
    from = RandomBox(from.width, from.height, config.random_crop(), Hash(*seed, "crop"));
  } else if (config.fit() == DataConfig::crop) {
    from = LargestBox(from.width, from.height, size);
  } else {
    const double scale =
        std::min(static_cast<double>(size.width) / from.width, static_cast<double>(size.height) / from.height);
    to = Centred(std::max(Round(from.width * scale), 1), std::max(Round(from.height * scale), 1), size.width,
                 size.height);
    std::fill_n(out, size.pixels() * channels, 255);
  }
  ASSIGN_OR_RETURN(Image decoded, image.Decode(from, std::min(to.width, to.height), /*with_alpha=*/channels == 4));
  if (channels == 1) decoded = ToGrey(decoded);
  at::Tensor pixels = Resized(decoded, to.width, to.height, /*cubic=*/false);
  if (IsFlipped(config, seed)) pixels = pixels.flip(3);
  Copy(pixels, out + (int64_t{to.top} * size.width + to.left) * channels, size.width);
  return absl::OkStatus();
}

bool IsFlipped(const DataConfig& config, std::optional<uint64_t> seed) {
  return seed && config.flip() && Hash(*seed, "flip") % 2 == 1;
}

absl::Status FitForClip(const EncodedImage& image, int size, uint8_t* out) {
  // The far ends of a long strip would only be enlarged and thrown away.
  const int side = std::min(image.width(), image.height());
  const Box box =
      Centred(std::min(image.width(), 8 * side), std::min(image.height(), 8 * side), image.width(), image.height());
  ASSIGN_OR_RETURN(const Image decoded, image.Decode(box, 2 * size));
  const auto width = static_cast<int>(int64_t{size} * box.width / side);
  const auto height = static_cast<int>(int64_t{size} * box.height / side);
  // torchvision rounds halves to even.
  const auto margin = [size](int length) { return static_cast<int>(std::nearbyint((length - size) / 2.0)); };
  Copy(Resized(decoded, width, height, /*cubic=*/true).narrow(2, margin(height), size).narrow(3, margin(width), size),
       out, size);
  return absl::OkStatus();
}

absl::StatusOr<Image> ShrinkPicture(const EncodedImage& image, int side) {
  const double scale = std::min(static_cast<double>(side) / std::min(image.width(), image.height()), 1.0);
  ASSIGN_OR_RETURN(const Image decoded, image.Decode({0, 0, image.width(), image.height()}, side));
  Image small = {.width = Round(image.width() * scale), .height = Round(image.height() * scale), .channels = 3};
  small.pixels.resize(size_t{3} * small.width * small.height);
  Copy(Resized(decoded, small.width, small.height, /*cubic=*/false), small.pixels.data(), small.width);
  return small;
}

}  // namespace dalle2
