#include "dalle2/io/formats/file_kind.h"

#include <array>

#include "absl/strings/ascii.h"

namespace dalle2 {
namespace {

struct Signature {
  size_t offset;
  std::string_view bytes;
  std::string_view kind;
};

constexpr std::string_view kWebPage = "a web page, as a download that failed leaves";

constexpr std::array kSignatures = {
    Signature{0, "version https://git-lfs", "a Git LFS pointer, which `git lfs pull` replaces with the file"},
    Signature{0, "<!DOCTYPE html", kWebPage},
    Signature{0, "<!doctype html", kWebPage},
    Signature{0, "<html", kWebPage},
    Signature{0, "<?xml", "an XML document"},
    Signature{0, "<svg", "an SVG drawing"},
    Signature{0, "PAR1", "a Parquet file"},
    Signature{0, "PK\x03\x04", "a zip archive, such as a .zip, .npz or .pt"},
    Signature{0, "\x93NUMPY", "a .npy file"},
    Signature{0, "\x89HDF", "an HDF5 file"},
    Signature{0, "ARROW1", "an Arrow file"},
    Signature{0, "\xFF\xFF\xFF\xFF", "an Arrow stream, as `save_to_disk` writes"},
    Signature{0, "\xFF\x0A", "a JPEG XL image"},
    Signature{4, "JXL ", "a JPEG XL image"},
    Signature{4, "ftypavif", "an AVIF image"},
    Signature{4, "ftypheic", "a HEIC image"},
    Signature{4, "ftypmif1", "a HEIC image"},
    Signature{4, "ftyp", "a video"},
    Signature{0, "8BPS", "a Photoshop document"},
    Signature{5, {"\0\0\0{\"", 5}, "a safetensors file"},
};

}  // namespace

std::string_view KindOfFile(std::string_view start) {
  for (const auto& [offset, bytes, kind] : kSignatures) {
    if (start.size() >= offset && start.substr(offset).starts_with(bytes)) return kind;
  }
  return "";
}

bool IsWebPage(std::string_view start) { return KindOfFile(absl::StripLeadingAsciiWhitespace(start)) == kWebPage; }

}  // namespace dalle2
