#include "dalle2/data/metadata_survey.h"

#include <algorithm>
#include <cmath>

#include "absl/strings/str_format.h"
#include "dalle2/data/skip_log.h"

namespace dalle2 {
namespace {

constexpr size_t kMostFields = 1000;

}  // namespace

void Distribution::Add(double value) {
  least_ = count_ == 0 ? value : std::min(least_, value);
  most_ = count_ == 0 ? value : std::max(most_, value);
  ++count_;
  ++rounded_[ParseNumber(absl::StrFormat("%.4g", value)).value_or(value)];
}

double Distribution::Quantile(double share) const {
  if (share <= 0) return least_;
  if (share >= 1) return most_;
  auto before = static_cast<int64_t>(share * static_cast<double>(count_ - 1));
  for (const auto& [value, count] : rounded_) {
    if (before < count) return std::clamp(value, least_, most_);
    before -= count;
  }
  return most_;
}

MetadataSurvey::MetadataSurvey(const DataConfig::Filter& filter) : filter_(filter) {
  for (const FilterTest& test : filter_.tests()) dropped_.push_back({.test = test.Describe()});
}

bool MetadataSurvey::Add(const SampleMetadata& metadata) {
  ++samples_;
  if (const std::optional<double> side = metadata.ShorterSide()) shorter_sides_.Add(*side);
  if (const std::optional<double> ratio = metadata.AspectRatio()) aspect_ratios_.Add(*ratio);
  for (const auto& [name, value] : metadata.fields) {
    if (fields_.size() >= kMostFields && !fields_.contains(name)) continue;
    Field& field = fields_[name];
    if (std::exchange(field.last_sample, samples_) == samples_) continue;
    if (const std::optional<double> number = ParseNumber(value)) {
      field.numbers.Add(*number);
    } else {
      ++field.texts;
    }
  }

  std::vector<Dropped*> failed;
  for (size_t i = 0; i < dropped_.size(); ++i) {
    const FilterTest& test = filter_.tests()[i];
    if (!test.ValueOf(metadata)) ++dropped_[i].missing;
    if (!test.Passes(metadata)) failed.push_back(&dropped_[i]);
  }
  for (Dropped* test : failed) ++test->failed;
  if (failed.size() == 1) ++failed[0]->failed_no_other;
  return failed.empty();
}

std::map<std::string, Distribution> MetadataSurvey::NumericFields() const {
  std::map<std::string, Distribution> numeric;
  for (const auto& [name, field] : fields_) {
    if (field.numbers.count() > field.texts) numeric[Printable(name)] = field.numbers;
  }
  return numeric;
}

}  // namespace dalle2
