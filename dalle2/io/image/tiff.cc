#include <tiffio.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <memory>

#include "absl/cleanup/cleanup.h"
#include "dalle2/base/status.h"
#include "dalle2/io/image/codec.h"

namespace dalle2 {
namespace {

// The first image of a TIFF file in memory.
class Tiff {
 public:
  explicit Tiff(std::string_view bytes) : bytes_(bytes) {
    TIFFOpenOptions* options = TIFFOpenOptionsAlloc();
    const absl::Cleanup release = [options] { TIFFOpenOptionsFree(options); };
    TIFFOpenOptionsSetMaxSingleMemAlloc(options, 480 << 20);
    TIFFOpenOptionsSetErrorHandlerExtR(options, KeepError, this);
    TIFFOpenOptionsSetWarningHandlerExtR(
        options, [](TIFF*, void*, const char*, const char*, va_list) { return 1; }, nullptr);
    const auto write = [](thandle_t, void*, tmsize_t) -> tmsize_t { return -1; };
    const auto close = [](thandle_t) { return 0; };
    const auto size = [](thandle_t self) -> toff_t { return static_cast<Tiff*>(self)->bytes_.size(); };
    tiff_ = TIFFClientOpenExt("", "rm", this, Read, write, Seek, close, size, nullptr, nullptr, options);
  }
  Tiff(const Tiff&) = delete;
  Tiff& operator=(const Tiff&) = delete;
  ~Tiff() {
    if (tiff_ != nullptr) TIFFClose(tiff_);
  }

  TIFF* get() const { return tiff_; }
  absl::Status Error() const { return BadInput("its TIFF data is damaged (", error_.data(), ")"); }

 private:
  static tmsize_t Read(thandle_t handle, void* out, tmsize_t size) {
    Tiff& self = *static_cast<Tiff*>(handle);
    const size_t count = self.bytes_.copy(static_cast<char*>(out), size, std::min(self.offset_, self.bytes_.size()));
    self.offset_ += count;
    return static_cast<tmsize_t>(count);
  }

  static toff_t Seek(thandle_t handle, toff_t offset, int whence) {
    Tiff& self = *static_cast<Tiff*>(handle);
    if (whence == SEEK_CUR) offset += self.offset_;
    if (whence == SEEK_END) offset += self.bytes_.size();
    self.offset_ = offset;
    return offset;
  }

  static int KeepError(TIFF* /*tiff*/, void* handle, const char* /*module*/, const char* format, va_list arguments) {
    auto& error = static_cast<Tiff*>(handle)->error_;
    std::vsnprintf(error.data(), error.size(), format, arguments);
    return 1;
  }

  std::string_view bytes_;
  size_t offset_ = 0;
  std::array<char, 200> error_{};
  TIFF* tiff_ = nullptr;
};

// libtiff multiplies the colours by the opacity, except in a grey image with interleaved channels.
void Unpremultiply(uint8_t* rgba, size_t pixels) {
  for (; pixels > 0; --pixels, rgba += 4) {
    for (int c = 0; c < 3 && rgba[3] != 0 && rgba[3] != 255; ++c)
      rgba[c] = std::min((255 * rgba[c] + rgba[3] / 2) / rgba[3], 255);
  }
}

}  // namespace

absl::StatusOr<PictureHeader> TiffHeader(std::string_view bytes) {
  const Tiff tiff(bytes);
  if (tiff.get() == nullptr) return tiff.Error();
  uint32_t width = 0;
  uint32_t height = 0;
  uint16_t orientation = 1;
  TIFFGetField(tiff.get(), TIFFTAG_IMAGEWIDTH, &width);
  TIFFGetField(tiff.get(), TIFFTAG_IMAGELENGTH, &height);
  TIFFGetField(tiff.get(), TIFFTAG_ORIENTATION, &orientation);
  return PictureHeader{width, height, orientation};
}

absl::StatusOr<Image> DecodeTiff(std::string_view bytes, const Crop& crop) {
  const Tiff tiff(bytes);
  if (tiff.get() == nullptr) return tiff.Error();
  TIFFRGBAImage image;
  std::array<char, 1024> why{};
  if (TIFFRGBAImageBegin(&image, tiff.get(), /*stop_on_error=*/1, why.data()) == 0)
    return BadInput("it is a kind of TIFF that cannot be read as RGB (", why.data(), ")");
  const absl::Cleanup end = [&] { TIFFRGBAImageEnd(&image); };
  image.req_orientation = image.orientation;  // The caller turns it.
  std::vector<uint32_t> pixels(size_t{image.width} * image.height);
  if (TIFFRGBAImageGet(&image, pixels.data(), image.width, image.height) == 0) return tiff.Error();
  auto* rgba = reinterpret_cast<uint8_t*>(pixels.data());
  const bool is_grey = image.photometric == PHOTOMETRIC_MINISBLACK || image.photometric == PHOTOMETRIC_MINISWHITE;
  if (!is_grey || image.isContig == 0 || image.alpha == EXTRASAMPLE_ASSOCALPHA) Unpremultiply(rgba, pixels.size());
  RowCollector collector(crop);
  for (size_t y = 0; y < image.height; ++y) collector.Add(static_cast<int>(y), rgba + 4 * y * image.width);
  return std::move(collector).Finish();
}

}  // namespace dalle2
