#include <gif_lib.h>

#include <array>

#include "absl/cleanup/cleanup.h"
#include "dalle2/base/status.h"
#include "dalle2/io/image/codec.h"

namespace dalle2 {
namespace {

int TakeBytes(GifFileType* gif, GifByteType* out, int size) {
  auto& rest = *static_cast<std::string_view*>(gif->UserData);
  const size_t count = rest.copy(reinterpret_cast<char*>(out), size);
  rest.remove_prefix(count);
  return static_cast<int>(count);
}

// Reads up to the first frame's pixels, and sets the index of its transparent colour.
bool FindFirstFrame(GifFileType* gif, int& transparent) {
  GifRecordType type = UNDEFINED_RECORD_TYPE;
  while (DGifGetRecordType(gif, &type) == GIF_OK && type == EXTENSION_RECORD_TYPE) {
    int code = 0;
    GifByteType* block = nullptr;
    if (DGifGetExtension(gif, &code, &block) != GIF_OK) return false;
    GraphicsControlBlock control;
    if (code == GRAPHICS_EXT_FUNC_CODE && block != nullptr &&
        DGifExtensionToGCB(block[0], block + 1, &control) == GIF_OK)
      transparent = control.TransparentColor;
    while (block != nullptr) {
      if (DGifGetExtensionNext(gif, &block) != GIF_OK) return false;
    }
  }
  return type == IMAGE_DESC_RECORD_TYPE && DGifGetImageDesc(gif) == GIF_OK;
}

// Fills the frame's part of the canvas with palette indices.
bool ReadFrame(GifFileType* gif, std::vector<uint8_t>& canvas) {
  const GifImageDesc& frame = gif->Image;
  if (frame.Width < 1 || frame.Left + frame.Width > gif->SWidth || frame.Top + frame.Height > gif->SHeight)
    return false;
  using Passes = std::vector<std::pair<int, int>>;  // The first row, and the step.
  for (const auto& [first, step] : frame.Interlace ? Passes{{0, 8}, {4, 8}, {2, 4}, {1, 2}} : Passes{{0, 1}}) {
    for (int64_t y = first; y < frame.Height; y += step) {
      if (DGifGetLine(gif, &canvas[(frame.Top + y) * gif->SWidth + frame.Left], frame.Width) != GIF_OK) return false;
    }
  }
  return true;
}

}  // namespace

absl::StatusOr<PictureHeader> GifHeader(std::string_view bytes) {
  if (bytes.size() < 13) return BadInput("its GIF data is cut short");
  return PictureHeader{ReadNumber(bytes, 6, 2, false), ReadNumber(bytes, 8, 2, false)};
}

// An animation gives its first frame, as in Pillow.
absl::StatusOr<Image> DecodeGif(std::string_view bytes, const Crop& crop) {
  absl::Status damaged = BadInput("its GIF data is damaged or cut short");
  GifFileType* gif = DGifOpen(&bytes, TakeBytes, nullptr);
  if (gif == nullptr) return damaged;
  const absl::Cleanup close = [gif] { DGifCloseFile(gif, nullptr); };
  int transparent = NO_TRANSPARENT_COLOR;
  if (!FindFirstFrame(gif, transparent)) return damaged;
  std::vector<uint8_t> canvas(static_cast<size_t>(gif->SWidth) * gif->SHeight, std::max(transparent, 0));
  const ColorMapObject* palette = gif->Image.ColorMap != nullptr ? gif->Image.ColorMap : gif->SColorMap;
  if (palette == nullptr || !ReadFrame(gif, canvas)) return damaged;

  RowCollector collector(crop);
  std::vector<std::array<uint8_t, 4>> row(gif->SWidth);
  for (int y = 0; y < gif->SHeight; ++y) {
    for (size_t x = 0; x < row.size(); ++x) {
      const int index = canvas[y * row.size() + x];
      const GifColorType colour = index < palette->ColorCount ? palette->Colors[index] : GifColorType();
      row[x] = {colour.Red, colour.Green, colour.Blue, static_cast<uint8_t>(index == transparent ? 0 : 255)};
    }
    collector.Add(y, row[0].data());
  }
  return std::move(collector).Finish();
}

}  // namespace dalle2
