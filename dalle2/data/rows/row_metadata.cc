#include "dalle2/data/rows/row_metadata.h"

#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "dalle2/base/status.h"
#include "dalle2/data/metadata_files.h"
#include "dalle2/data/selection.h"

namespace dalle2 {
namespace {

absl::Status CheckHasSizes(const ParquetFile& file) {
  std::vector<std::string> names;
  for (const ParquetFile::Column& column : file.columns()) names.push_back(column.name);
  const auto has = [&](std::string_view wanted) {
    return std::ranges::any_of(names, [&](const std::string& name) { return absl::EqualsIgnoreCase(name, wanted); });
  };
  if ((has("width") && has("height")) || (has("original_width") && has("original_height"))) return absl::OkStatus();
  return BadInput("data.filter tests the images' sizes, and ", file.url(), " has no width and height. Its columns are ",
                  Printable(absl::StrJoin(names, ", ")), ". `dalle2 embed` writes the sizes, into a new --out.");
}

absl::Status ReadMetadata(const RowFiles& files, const SampleFilter& filter, const Storage& storage,
                          const MetadataSource::Visit& visit) {
  ASSIGN_OR_RETURN(const ParquetFile file, ParquetFile::Open(files.metadata, storage));
  RETURN_IF_ERROR(CheckSameRows(files, files.metadata, file.rows()));
  if (filter.needs_size()) RETURN_IF_ERROR(CheckHasSizes(file));
  ParquetFields fields = ParquetFields::Named(file, filter.FieldsToRead());
  for (int64_t row = 0; row < file.rows(); ++row) {
    ASSIGN_OR_RETURN(SampleMetadata metadata, fields.Read(row));
    if (filter.needs_size()) metadata.TakeSizeFromFields();
    visit(metadata, [&] { return absl::StrCat("row ", row, " of ", files.metadata); });
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status SelectRows(const DataConfig::Source& source, const DataContext& context, std::vector<RowFiles>& files) {
  ASSIGN_OR_RETURN(const ParquetFile first, ParquetFile::Open(files[0].metadata, context.storage));
  const auto read = [&](int64_t part, const Storage& storage, const MetadataSource::Visit& visit) {
    return ReadMetadata(files[part], context.filter, storage, visit);
  };
  const MetadataSource rows = {.config = source,
                               .holder = "the Parquet files of its metadata",
                               .other_fields = NumericColumns(first),
                               .read = read};
  std::vector<int64_t> sizes(files.size());
  std::ranges::transform(files, sizes.begin(), &RowFiles::rows);
  ASSIGN_OR_RETURN(auto passes, SelectSamples(rows, sizes, FilterScope::kFieldsAndSize, context));
  for (size_t i = 0; i < files.size(); ++i) {
    files[i].selection = HashOfSelection(passes[i]);
    files[i].splits.KeepOnly(std::move(passes[i]));
  }
  return absl::OkStatus();
}

}  // namespace dalle2
