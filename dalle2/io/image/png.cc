#include <png.h>

#include <stdexcept>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "dalle2/base/status.h"
#include "dalle2/io/formats/inflate.h"
#include "dalle2/io/image/codec.h"

namespace dalle2 {
namespace {

// libpng's handler must not return. Unlike its own longjmp, an exception runs our destructors.
[[noreturn]] void Throw(png_structp /*png*/, const char* text) { throw std::runtime_error(text); }
void Ignore(png_structp /*png*/, const char* /*text*/) {}

void TakeBytes(png_structp png, png_bytep out, size_t size) {
  auto& rest = *static_cast<std::string_view*>(png_get_io_ptr(png));
  if (rest.size() < size) png_error(png, "it is cut short");
  rest.remove_prefix(rest.copy(reinterpret_cast<char*>(out), size));
}

Image ReadRows(png_structp png, png_infop info, const Crop& crop) {
  png_set_keep_unknown_chunks(png, PNG_HANDLE_CHUNK_NEVER, nullptr, -1);  // All but those that pixels need.
  png_read_info(png, info);
  png_set_expand(png);
  png_set_scale_16(png);
  png_set_gray_to_rgb(png);
  png_set_add_alpha(png, 255, PNG_FILLER_AFTER);
  const int passes = png_set_interlace_handling(png);
  png_read_update_info(png, info);
  const auto height = static_cast<int>(png_get_image_height(png, info));
  const size_t stride = png_get_rowbytes(png, info);
  // An interlaced image fills in each row several times. The others need one row of memory.
  const auto rows =
      std::make_unique_for_overwrite<uint8_t[]>(stride * (passes > 1 ? height : 1));  // NOLINT(*-c-arrays)
  RowCollector collector(crop);
  for (int pass = 1; pass <= passes; ++pass) {
    for (int y = 0; y < height; ++y) {
      uint8_t* row = &rows[passes > 1 ? y * stride : 0];
      png_read_row(png, row, nullptr);
      if (pass == passes) collector.Add(y, row);
    }
  }
  return std::move(collector).Finish();
}

// ImageMagick stores EXIF in a text chunk: an empty line, "exif", the length, and then lines of hexadecimal digits.
std::string ExifInText(std::string_view type, std::string_view body) {
  if (type != "tEXt" && type != "zTXt") return "";
  if (!absl::ConsumePrefix(&body, {"Raw profile type exif\0", 22}) || body.empty()) return "";
  const std::string text = type == "zTXt" ? Inflate(body.substr(1), 1 << 20).value_or("") : std::string(body);
  const std::vector<std::string_view> lines = absl::StrSplit(text, '\n');
  std::string exif;
  if (lines.size() < 4 || !absl::HexStringToBytes(absl::StrJoin(lines.begin() + 3, lines.end(), ""), &exif)) return "";
  return std::string(absl::StripPrefix(exif, {"Exif\0\0", 6}));
}

}  // namespace

absl::StatusOr<PictureHeader> PngHeader(std::string_view bytes) {
  if (bytes.size() < 33 || bytes.substr(12, 4) != "IHDR") return BadInput("its PNG header is damaged");
  PictureHeader header = {ReadNumber(bytes, 16, 4, true), ReadNumber(bytes, 20, 4, true)};
  for (size_t at = 8; at + 8 <= bytes.size(); at += size_t{12} + ReadNumber(bytes, at, 4, true)) {
    const std::string_view type = bytes.substr(at + 4, 4);
    const std::string_view body = bytes.substr(at + 8, ReadNumber(bytes, at, 4, true));
    if (type == "eXIf") header.orientation = ExifOrientation(body);
    if (const std::string exif = ExifInText(type, body); !exif.empty()) header.orientation = ExifOrientation(exif);
  }
  return header;
}

absl::StatusOr<Image> DecodePng(std::string_view bytes, const Crop& crop) {
  png_structp png = png_create_read_struct(PNG_LIBPNG_VER_STRING, nullptr, Throw, Ignore);
  png_infop info = png_create_info_struct(png);
  const absl::Cleanup destroy = [&] { png_destroy_read_struct(&png, &info, nullptr); };
  png_set_read_fn(png, &bytes, TakeBytes);
  try {
    return ReadRows(png, info, crop);
  } catch (const std::runtime_error& error) {
    return BadInput("its PNG data is damaged (", error.what(), ")");
  }
}

std::string_view PngNote(std::string_view bytes, std::string_view name) {
  // Not compressed, and in no language.
  const std::string start = absl::StrCat("iTXt", name, std::string(5, '\0'));
  const size_t place = bytes.substr(0, bytes.find("IDAT")).find(start);
  if (!bytes.starts_with("\x89PNG") || place == std::string_view::npos) return "";
  const size_t length = png_get_uint_32(reinterpret_cast<png_const_bytep>(&bytes[place - 4]));
  return bytes.substr(place, std::max(length + 4, start.size())).substr(start.size());
}

std::string EncodePng(const Image& image, const std::map<std::string, std::string>& notes) {
  png_structp png = png_create_write_struct(PNG_LIBPNG_VER_STRING, nullptr, Throw, Ignore);
  png_infop info = png_create_info_struct(png);
  const absl::Cleanup destroy = [&] { png_destroy_write_struct(&png, &info); };
  std::string bytes;
  const auto append = [](png_structp writer, png_bytep data, size_t size) {
    static_cast<std::string*>(png_get_io_ptr(writer))->append(reinterpret_cast<const char*>(data), size);
  };
  png_set_write_fn(png, &bytes, append, [](png_structp) {});
  const int colour = image.channels == 3 ? PNG_COLOR_TYPE_RGB : PNG_COLOR_TYPE_RGBA;
  png_set_IHDR(png, info, image.width, image.height, 8, image.channels == 1 ? PNG_COLOR_TYPE_GRAY : colour,
               PNG_INTERLACE_NONE, PNG_COMPRESSION_TYPE_DEFAULT, PNG_FILTER_TYPE_DEFAULT);
  for (const auto& [key, text] : notes) {
    const png_text chunk = {.compression = PNG_ITXT_COMPRESSION_NONE,
                            .key = const_cast<char*>(key.c_str()),
                            .text = const_cast<char*>(text.c_str())};
    png_set_text(png, info, &chunk, 1);
  }
  png_write_info(png, info);
  for (int64_t y = 0; y < image.height; ++y) png_write_row(png, &image.pixels[y * image.width * image.channels]);
  png_write_end(png, nullptr);
  return bytes;
}

}  // namespace dalle2
