#include "dalle2/data/transform.h"

#include <algorithm>
#include <cmath>

#include "dalle2/base/hash.h"
#include "dalle2/base/torch.h"

namespace dalle2 {
namespace {

int Round(double value) { return static_cast<int>(std::lround(std::min(value, 1e9))); }

Box Centred(int width, int height, int in_width, int in_height) {
  return {(in_width - width) / 2, (in_height - height) / 2, width, height};
}

// [1, channels, height, width], over channels-last memory.
at::Tensor View(const uint8_t* pixels, int width, int height, int channels, const Box& box) {
  const at::Tensor whole = at::from_blob(const_cast<uint8_t*>(pixels), {1, height, width, channels}, at::kByte);
  return whole.narrow(1, box.top, box.height).narrow(2, box.left, box.width).permute({0, 3, 1, 2});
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

void FitPicture(const Image& image, const DataConfig& config, std::optional<uint64_t> seed, uint8_t* out) {
  const int size = config.image_size();
  Box from = {0, 0, image.width, image.height};
  Box to = {0, 0, size, size};
  if (seed && config.has_random_crop()) {
    from = RandomBox(image.width, image.height, config.random_crop(), Hash(*seed, "crop"));
  } else if (config.fit() == DataConfig::crop) {
    const int side = std::min(image.width, image.height);
    from = Centred(side, side, image.width, image.height);
  } else {
    const double scale = static_cast<double>(size) / std::max(image.width, image.height);
    to = Centred(std::max(Round(image.width * scale), 1), std::max(Round(image.height * scale), 1), size, size);
    std::fill_n(out, size * size * image.channels, 255);
  }
  at::Tensor pixels = View(image.pixels.data(), image.width, image.height, image.channels, from);
  if (from.width != to.width || from.height != to.height) {
    pixels =
        at::_upsample_bilinear2d_aa(pixels.contiguous(at::MemoryFormat::ChannelsLast), {to.height, to.width}, false);
  }
  if (seed && config.flip() && Hash(*seed, "flip") % 2 == 1) pixels = pixels.flip(3);
  View(out, size, size, image.channels, to).copy_(pixels);
}

}  // namespace dalle2
