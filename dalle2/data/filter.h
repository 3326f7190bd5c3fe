// data.filter: which samples pass. A layout never gives out the others, so they take no slot in a batch, and count
// neither as read nor as skipped. Splits are assigned first, so a filter moves no sample between them.
//
// Tars, and the images in Parquet files, are tested as they are read. All else is tested when the data is opened: see
// selection.h.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "dalle2/config/data.pb.h"
#include "dalle2/data/metadata.h"

namespace dalle2 {

// The rules of a filter that need no data.
absl::Status CheckFilterConfig(const DataConfig::Filter& config);

struct FilterTest {
  std::optional<double> ValueOf(const SampleMetadata& metadata) const;
  bool Passes(const SampleMetadata& metadata) const;
  // "similarity >= 0.3"
  std::string Describe() const;

  enum class Kind : uint8_t { kShorterSide, kAspectRatio, kField } kind = Kind::kField;
  std::string name;
  std::optional<double> min;
  std::optional<double> max;
  bool keep_missing = false;
};

class SampleFilter {
 public:
  explicit SampleFilter(const DataConfig::Filter& config);

  const std::vector<FilterTest>& tests() const { return tests_; }
  bool empty() const { return tests_.empty(); }
  bool Has(FilterTest::Kind kind) const;
  bool needs_size() const { return Has(FilterTest::Kind::kShorterSide) || Has(FilterTest::Kind::kAspectRatio); }
  bool needs_fields() const { return Has(FilterTest::Kind::kField); }
  // The names of the fields that the tests read, those that may tell a size included.
  std::vector<std::string> FieldsToRead() const;

  bool PassesSize(const SampleMetadata& metadata) const;
  bool PassesFields(const SampleMetadata& metadata) const;

 private:
  std::vector<FilterTest> tests_;
};

}  // namespace dalle2
