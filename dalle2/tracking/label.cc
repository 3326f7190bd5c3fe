#include "dalle2/tracking/label.h"

#include <freetype/freetype.h>
#include <ft2build.h>

#include "dalle2/assets/assets.h"
#include "dalle2/text/encoding.h"

namespace dalle2 {
namespace {

constexpr int kLines = 2;

class Font {
 public:
  explicit Font(int pixels) {
    const std::string_view bytes = LabelFont();
    CHECK_EQ(FT_Init_FreeType(&library_), 0);
    CHECK_EQ(FT_New_Memory_Face(library_, reinterpret_cast<const FT_Byte*>(bytes.data()), std::ssize(bytes), 0, &face_),
             0);
    FT_Set_Pixel_Sizes(face_, 0, pixels);
  }
  Font(const Font&) = delete;
  Font& operator=(const Font&) = delete;
  ~Font() { FT_Done_FreeType(library_); }

  // How many of the first characters fit.
  size_t Fitting(std::u32string_view text, int64_t width) const {
    size_t count = 0;
    for (; count < text.size(); ++count) {
      width -= Load(text[count]).advance.x / 64;
      if (width < 0) break;
    }
    return count;
  }

  void Draw(std::u32string_view text, int64_t baseline, const at::Tensor& canvas) const {
    auto pixels = canvas.accessor<float, 2>();
    int64_t pen = 1;
    for (const char32_t character : text) {
      const FT_GlyphSlotRec& glyph = Load(character);
      for (int64_t row = 0; row < glyph.bitmap.rows; ++row) {
        for (int64_t column = 0; column < glyph.bitmap.width; ++column) {
          const int64_t y = baseline - glyph.bitmap_top + row;
          const int64_t x = pen + glyph.bitmap_left + column;
          if (y < 0 || y >= canvas.size(0) || x < 0 || x >= canvas.size(1)) continue;
          pixels[y][x] *= 1 - static_cast<float>(glyph.bitmap.buffer[row * glyph.bitmap.pitch + column]) / 255;
        }
      }
      pen += glyph.advance.x / 64;
    }
  }

 private:
  const FT_GlyphSlotRec& Load(char32_t character) const {
    FT_Load_Char(face_, character < ' ' ? ' ' : character, FT_LOAD_RENDER | FT_LOAD_TARGET_LIGHT);
    return *face_->glyph;
  }

  FT_Library library_ = nullptr;
  FT_Face face_ = nullptr;
};

}  // namespace

at::Tensor DrawLabel(std::string_view utf8, int64_t width) {
  const int size = static_cast<int>(std::clamp<int64_t>(width / 20, 11, 32));
  const int line_height = size * 5 / 4;
  const Font font(size);
  const at::Tensor canvas = at::ones({kLines * line_height + size / 2, width});
  std::u32string rest = ToCodePoints(utf8);
  for (int line = 1; line <= kLines && !rest.empty(); ++line) {
    size_t count = font.Fitting(rest, width - 2);
    if (count < rest.size() && line == kLines) {
      rest = rest.substr(0, font.Fitting(rest, width - 2 - size)) + U'\u2026';
      count = rest.size();
    } else if (const size_t space = rest.rfind(' ', count); count < rest.size() && space != std::u32string::npos) {
      count = space + 1;
    }
    font.Draw(rest.substr(0, count), line * line_height - 1, canvas);
    rest.erase(0, count);
  }
  return canvas.unsqueeze(0);
}

}  // namespace dalle2
