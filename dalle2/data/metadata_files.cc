#include "dalle2/data/metadata_files.h"

#include "absl/strings/match.h"
#include "dalle2/base/status.h"
#include "dalle2/data/captions.h"
#include "dalle2/io/formats/json.h"
#include "dalle2/text/encoding.h"

namespace dalle2 {
namespace {

using Kind = ParquetFile::Column::Kind;

bool HasInAnyCase(const std::vector<std::string>& names, std::string_view name) {
  return std::ranges::any_of(names, [&](const std::string& one) { return absl::EqualsIgnoreCase(one, name); });
}

void AddValue(const std::string& name, const nlohmann::json& value, SampleMetadata& metadata) {
  if (value.is_string()) metadata.Add(name, value.get_ref<const std::string&>());
  if (value.is_number() || value.is_boolean()) metadata.Add(name, value.dump());
  if (!value.is_object()) return;
  for (const auto& [key, inner] : value.items()) AddValue(absl::StrCat(name, ".", key), inner, metadata);
}

}  // namespace

bool IsCaptionField(std::string_view name, const DataConfig::Captions& config) {
  return HasInAnyCase(CaptionColumns(config), name);
}

void AddJsonFields(const nlohmann::json& object, const DataConfig::Captions& config, SampleMetadata& metadata) {
  if (!object.is_object()) return;
  const std::vector<std::string> captions = CaptionColumns(config);
  for (const auto& [key, value] : object.items()) {
    if (!HasInAnyCase(captions, key)) AddValue(key, value, metadata);
  }
}

void AddJsonFile(std::string_view bytes, std::string_view name, const DataContext& context, SampleMetadata& metadata) {
  const DataConfig::Captions& config = context.config.captions();
  const absl::StatusOr<nlohmann::json> object = ParseShallowJson(DecodeText(bytes, config.encoding()).text);
  if (object.ok()) return AddJsonFields(*object, config, metadata);
  if (!context.filter.needs_fields()) return;
  context.skipped.Remark(
      "unreadable .json files",
      absl::StrCat("the .json of ", name, " gives data.filter no fields: ", object.status().message()));
}

std::vector<std::string> NumericColumns(const ParquetFile& file) {
  std::vector<std::string> names;
  for (const ParquetFile::Column& column : file.columns()) {
    if (column.kind == Kind::kNumber) names.push_back(column.name);
  }
  return names;
}

ParquetFields ParquetFields::Named(const ParquetFile& file, const std::vector<std::string>& names) {
  ParquetFields fields;
  for (const ParquetFile::Column& column : file.columns()) {
    if ((column.kind == Kind::kNumber || column.kind == Kind::kText) && HasInAnyCase(names, column.name))
      fields.columns_.emplace_back(column.name, ParquetColumn(file, column));
  }
  return fields;
}

ParquetFields ParquetFields::All(const ParquetFile& file, const DataConfig::Captions& config) {
  std::vector<std::string> names;
  for (const ParquetFile::Column& column : file.columns()) {
    if (!IsCaptionField(column.name, config)) names.push_back(column.name);
  }
  return Named(file, names);
}

absl::StatusOr<SampleMetadata> ParquetFields::Read(int64_t row) {
  SampleMetadata metadata;
  for (auto& [name, column] : columns_) {
    ASSIGN_OR_RETURN(const std::vector<std::string> cell, column.Read(row));
    if (cell.size() == 1) metadata.Add(name, cell[0]);
  }
  return metadata;
}

}  // namespace dalle2
