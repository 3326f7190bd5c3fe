#include "dalle2/data/filter.h"

#include <algorithm>

#include "dalle2/base/status.h"

namespace dalle2 {
namespace {

std::optional<double> If(bool is_set, double value) { return is_set ? std::optional(value) : std::nullopt; }

}  // namespace

absl::Status CheckFilterConfig(const DataConfig::Filter& config) {
  if (config.has_max_aspect_ratio() && config.min_aspect_ratio() > config.max_aspect_ratio())
    return BadInput("data.filter.min_aspect_ratio is above max_aspect_ratio. Swap them.");
  for (const DataConfig::Filter::Field& field : config.fields()) {
    if (field.name().empty() || (!field.has_min() && !field.has_max())) {
      return BadInput(
          "each of data.filter.fields needs a name, and a min or a max, as in {name: \"similarity\" min: 0.3}.");
    }
    if (field.has_min() && field.has_max() && field.min() > field.max())
      return BadInput("data.filter.fields has a min above its max for ", field.name(), ". Swap them.");
  }
  return absl::OkStatus();
}

std::optional<double> FilterTest::ValueOf(const SampleMetadata& metadata) const {
  if (kind == Kind::kShorterSide) return metadata.ShorterSide();
  if (kind == Kind::kAspectRatio) return metadata.AspectRatio();
  return metadata.Number(name);
}

bool FilterTest::Passes(const SampleMetadata& metadata) const {
  const std::optional<double> value = ValueOf(metadata);
  if (!value) return keep_missing;
  return *value >= min.value_or(*value) && *value <= max.value_or(*value);
}

std::string FilterTest::Describe() const {
  if (min && max) return absl::StrCat(*min, " <= ", name, " <= ", *max);
  return min ? absl::StrCat(name, " >= ", *min) : absl::StrCat(name, " <= ", max.value_or(0));
}

SampleFilter::SampleFilter(const DataConfig::Filter& config) {
  using Kind = FilterTest::Kind;
  if (config.has_min_side())
    tests_.push_back({.kind = Kind::kShorterSide, .name = "shorter_side", .min = config.min_side()});
  if (config.has_min_aspect_ratio())
    tests_.push_back({.kind = Kind::kAspectRatio, .name = "aspect_ratio", .min = config.min_aspect_ratio()});
  if (config.has_max_aspect_ratio())
    tests_.push_back({.kind = Kind::kAspectRatio, .name = "aspect_ratio", .max = config.max_aspect_ratio()});
  for (const DataConfig::Filter::Field& field : config.fields()) {
    tests_.push_back({.name = field.name(),
                      .min = If(field.has_min(), field.min()),
                      .max = If(field.has_max(), field.max()),
                      .keep_missing = field.keep_missing()});
  }
}

bool SampleFilter::Has(FilterTest::Kind kind) const { return std::ranges::count(tests_, kind, &FilterTest::kind) > 0; }

std::vector<std::string> SampleFilter::FieldsToRead() const {
  std::vector<std::string> names;
  if (needs_size()) names = {"width", "height", "original_width", "original_height"};
  for (const FilterTest& test : tests_) {
    if (test.kind == FilterTest::Kind::kField) names.push_back(test.name);
  }
  return names;
}

bool SampleFilter::PassesSize(const SampleMetadata& metadata) const {
  return std::ranges::all_of(
      tests_, [&](const FilterTest& test) { return test.kind == FilterTest::Kind::kField || test.Passes(metadata); });
}

bool SampleFilter::PassesFields(const SampleMetadata& metadata) const {
  return std::ranges::all_of(
      tests_, [&](const FilterTest& test) { return test.kind != FilterTest::Kind::kField || test.Passes(metadata); });
}

}  // namespace dalle2
