// What is known of a sample without decoding its image: its size, and fields such as LAION's similarity. data.filter
// tests it, `inspect` shows its ranges, and `embed` and `convert shards` copy it.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace dalle2 {

// Reads 12, 0.5, 1e-3, 0,5 and true. 1,024 is no number, since its comma could be either separator.
std::optional<double> ParseNumber(std::string_view text);

struct SampleMetadata {
  // Leaves out an empty value, and null, NaN, N/A and the like. Long text is cut.
  void Add(std::string_view name, std::string_view value);
  // Sets the size from the image's header. It stays unknown if that cannot be read.
  void ReadSize(std::string_view image);
  // For a sample that has no image: sets it from the fields width and height, or else from the original's.
  void TakeSizeFromFields();

  // A name matches in any case, unless another field has it exactly.
  std::optional<std::string_view> Find(std::string_view name) const;
  std::optional<double> Number(std::string_view name) const;
  // The fields that are numbers, but for `width` and `height`, which describe one copy of the image.
  std::vector<std::pair<std::string, double>> NumbersToCopy() const;

  // img2dataset may have enlarged the image, and made it square. These two see through that if there are the fields
  // original_width and original_height. Both give nothing if the size is unknown.
  std::optional<double> ShorterSide() const;
  std::optional<double> AspectRatio() const;

  // Pixels of the stored image, after its EXIF rotation. 0: unknown.
  int width = 0;
  int height = 0;
  std::vector<std::pair<std::string, std::string>> fields;
};

}  // namespace dalle2
