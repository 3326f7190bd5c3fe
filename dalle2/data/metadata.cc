#include "dalle2/data/metadata.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_replace.h"
#include "dalle2/io/image/image.h"
#include "dalle2/text/encoding.h"

namespace dalle2 {
namespace {

constexpr size_t kLongestValue = 64;

// As pandas, R and spreadsheets write a missing value.
bool IsMissing(std::string_view value) {
  constexpr std::array kWords = {"", "-", "na", "n/a", "#n/a", "<na>", "nan", "-nan", "none", "null"};
  return std::ranges::any_of(kWords, [&](const char* word) { return absl::EqualsIgnoreCase(value, word); });
}

bool CommaMayGroupThousands(std::string_view text, size_t comma) {
  const size_t first = text.find_first_not_of("+-");
  return text.size() - comma == 4 && comma - first <= 3 && text[first] != '0';
}

std::optional<std::pair<double, double>> OriginalSize(const SampleMetadata& metadata) {
  const double width = metadata.Number("original_width").value_or(0);
  const double height = metadata.Number("original_height").value_or(0);
  return width > 0 && height > 0 ? std::optional(std::pair(width, height)) : std::nullopt;
}

}  // namespace

std::optional<double> ParseNumber(std::string_view text) {
  if (absl::EqualsIgnoreCase(text, "true")) return 1;
  if (absl::EqualsIgnoreCase(text, "false")) return 0;
  double number = 0;
  const size_t comma = text.find(',');
  const bool parses =
      comma == std::string_view::npos
          ? absl::SimpleAtod(text, &number)
          : !CommaMayGroupThousands(text, comma) && absl::SimpleAtod(absl::StrReplaceAll(text, {{",", "."}}), &number);
  return parses && std::isfinite(number) ? std::optional(number) : std::nullopt;
}

void SampleMetadata::Add(std::string_view name, std::string_view value) {
  name = absl::StripAsciiWhitespace(name);
  value = absl::StripAsciiWhitespace(value);
  // img2dataset's key is a name, though it is made of digits.
  if (name.empty() || name == "key" || IsMissing(value)) return;
  std::string& kept = fields.emplace_back(name, CutText(value, kLongestValue)).second;
  if (value.size() > kLongestValue) kept += "...";
}

void SampleMetadata::ReadSize(std::string_view image) {
  const absl::StatusOr<EncodedImage> header = EncodedImage::Open(image, INT64_MAX);
  width = header.ok() ? header->width() : 0;
  height = header.ok() ? header->height() : 0;
}

void SampleMetadata::TakeSizeFromFields() {
  const auto pixels = [this](std::string_view name, std::string_view otherwise) {
    return static_cast<int>(std::clamp(Number(name).value_or(Number(otherwise).value_or(0)), 0.0, 1e9));
  };
  width = pixels("width", "original_width");
  height = pixels("height", "original_height");
}

std::optional<std::string_view> SampleMetadata::Find(std::string_view name) const {
  std::optional<std::string_view> found;
  for (const auto& [own, value] : fields) {
    if (own == name) return value;
    if (!found && absl::EqualsIgnoreCase(own, name)) found = value;
  }
  return found;
}

std::optional<double> SampleMetadata::Number(std::string_view name) const {
  const std::optional<std::string_view> value = Find(name);
  return value ? ParseNumber(*value) : std::nullopt;
}

std::vector<std::pair<std::string, double>> SampleMetadata::NumbersToCopy() const {
  std::vector<std::pair<std::string, double>> numbers;
  for (const auto& [name, value] : fields) {
    if (absl::EqualsIgnoreCase(name, "width") || absl::EqualsIgnoreCase(name, "height")) continue;
    const bool is_first = std::ranges::count(numbers, name, &std::pair<std::string, double>::first) == 0;
    if (const std::optional<double> number = ParseNumber(value); number && is_first)
      numbers.emplace_back(name, *number);
  }
  return numbers;
}

std::optional<double> SampleMetadata::ShorterSide() const {
  if (width <= 0 || height <= 0) return std::nullopt;
  const auto [original_width, original_height] = OriginalSize(*this).value_or(std::pair(width, height));
  return std::min<double>(std::min(width, height), std::min(original_width, original_height));
}

std::optional<double> SampleMetadata::AspectRatio() const {
  if (width <= 0 || height <= 0) return std::nullopt;
  if (width != height) return static_cast<double>(width) / height;
  const auto [original_width, original_height] = OriginalSize(*this).value_or(std::pair(1, 1));
  return original_width / original_height;
}

}  // namespace dalle2
