// Reads samples' metadata from JSON objects and from Parquet columns. Captions are not metadata.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "dalle2/data/layout.h"
#include "dalle2/io/formats/parquet.h"
#include "nlohmann/json.hpp"

namespace dalle2 {

inline constexpr int64_t kLargestJsonFile = 1 << 20;

bool IsCaptionField(std::string_view name, const DataConfig::Captions& config);

// The field `b` of an object in the field `a` is named a.b. Lists are left out.
void AddJsonFields(const nlohmann::json& object, const DataConfig::Captions& config, SampleMetadata& metadata);

// The same for the bytes of the .json of the sample `name`. If they are not JSON, the sample has no fields.
void AddJsonFile(std::string_view bytes, std::string_view name, const DataContext& context, SampleMetadata& metadata);

// The names of a file's columns of numbers.
std::vector<std::string> NumericColumns(const ParquetFile& file);

class ParquetFields {
 public:
  // Reads the columns of these names, in any case.
  static ParquetFields Named(const ParquetFile& file, const std::vector<std::string>& names);
  // Those of numbers, and those of text, which may hold numbers too.
  static ParquetFields All(const ParquetFile& file, const DataConfig::Captions& config);

  absl::StatusOr<SampleMetadata> Read(int64_t row);

 private:
  std::vector<std::pair<std::string, ParquetColumn>> columns_;
};

}  // namespace dalle2
