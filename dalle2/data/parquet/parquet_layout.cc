#include "dalle2/data/parquet/parquet_layout.h"

#include "absl/strings/str_join.h"
#include "dalle2/base/hash.h"
#include "dalle2/base/parallel.h"
#include "dalle2/base/status.h"
#include "dalle2/base/strings.h"
#include "dalle2/data/captions.h"
#include "dalle2/data/file_names.h"
#include "dalle2/data/identity.h"
#include "dalle2/data/metadata_files.h"
#include "dalle2/data/rows/keyed_rows.h"
#include "dalle2/data/selection.h"
#include "dalle2/data/shard_files.h"
#include "dalle2/data/splits.h"
#include "dalle2/io/formats/parquet.h"

namespace dalle2 {
namespace {

using Column = ParquetFile::Column;

// data.picture_extension names one. Otherwise it is `image`, or the first Image feature, or img2dataset's `jpg`.
std::optional<Column> FindImages(const ParquetFile& file, const DataConfig& config) {
  std::optional<Column> found;
  for (const Column& column : file.columns()) {
    if (column.kind != Column::Kind::kImage && column.kind != Column::Kind::kBytes) continue;
    if (column.name == (config.has_picture_extension() ? config.picture_extension() : "image")) return column;
    const bool is_usual = column.kind == Column::Kind::kImage || IsPictureExtension(column.name);
    if (!found && is_usual && !config.has_picture_extension()) found = column;
  }
  return found;
}

struct Table {
  std::string KeyOf(int64_t row) const { return absl::StrCat(Path(source.url.name()).stem().string(), "/", row); }

  ShardFile source;
  std::optional<ParquetFile> file;
  std::optional<Column> images;
  std::optional<Column> captions;
  RowSplits splits;
};

absl::Status OpenTable(const ReadPlan& plan, const DataContext& context, Table& table) {
  const Url& url = table.source.url;
  if (url.scheme() == Url::Scheme::kPipe)
    return BadInput("a Parquet file is read from its end, and a command cannot seek. Give a path or a URL.");
  ASSIGN_OR_RETURN(table.file, ParquetFile::Open(url, context.storage));
  table.images = FindImages(*table.file, context.config);
  if (!table.images) {
    const auto name = [](std::string* out, const Column& column) { *out += column.name; };
    return BadInput(
        url, " has no column of images among ", absl::StrJoin(table.file->columns(), ", ", name),
        ". Name it with data.picture_extension. If the file has only URLs, download them with img2dataset.");
  }
  if (!plan.reads_captions()) return absl::OkStatus();
  const bool needed = (plan.always_tokens && !plan.optional_captions) || context.config.captions().has_column();
  ASSIGN_OR_RETURN(table.captions, FindCaptionColumn(*table.file, needed, context));
  return absl::OkStatus();
}

class TableReader : public ShardReader {
 public:
  TableReader(const Table& table, const Shard& shard, int64_t position, const KeyedRows* embeddings,
              const ReadPlan& plan, const DataContext& context)
      : table_(table),
        shard_(shard),
        embeddings_(embeddings),
        plan_(plan),
        context_(context),
        row_(table.splits.After(shard.split, position, shard.begin, shard.end)),
        position_(position) {
    const bool reads_metadata = plan.metadata || context.filter.needs_size();
    if (plan.reads_pictures() || reads_metadata) images_.emplace(*table.file, *table.images);
    if (reads_metadata) {
      fields_ = plan.metadata ? ParquetFields::All(*table.file, context.config.captions())
                              : ParquetFields::Named(*table.file, context.filter.FieldsToRead());
    }
    if (table.captions) captions_.emplace(*table.file, *table.captions);
  }

  absl::StatusOr<std::optional<Record>> Next() override {
    while (row_ < shard_.end) {
      const int64_t row = row_++;
      if (!table_.splits.Has(shard_.split, row)) continue;
      ++position_;
      ASSIGN_OR_RETURN(std::optional<Record> record, Read(row));
      if (record) return record;
    }
    return std::nullopt;
  }

  int64_t position() const override { return position_; }

 private:
  absl::StatusOr<std::optional<Record>> Read(int64_t row) {
    Record record = {.key = table_.KeyOf(row),
                     .name = absl::StrCat("row ", row, " of ", table_.source.url),
                     .caption_per_line = true};
    ASSIGN_OR_RETURN(std::vector<std::string> image, images_ ? images_->Read(row) : std::vector<std::string>());
    if (fields_) {
      ASSIGN_OR_RETURN(SampleMetadata metadata, fields_->Read(row));
      if (!image.empty()) metadata.ReadSize(image[0]);
      if (!context_.PassesSize(metadata, [&] { return record.name; })) return std::nullopt;
      if (plan_.metadata) record.metadata = std::move(metadata);
    }
    context_.skipped.CountRead();
    if (plan_.reads_pictures()) {
      if (image.empty())
        return context_.Skip(record, "samples with no picture",
                             "the file holds no bytes for its image, at most a path");
      record.picture = std::move(image[0]);
    }
    if (captions_) {
      ASSIGN_OR_RETURN(const std::vector<std::string> cell, captions_->Read(row));
      record.caption = CaptionInCell(cell, *table_.captions, record.name, context_);
    }
    ASSIGN_OR_RETURN(const bool joined, embeddings_ == nullptr ? true : embeddings_->Join(record, shard_.split_id));
    if (!joined) return std::nullopt;
    return context_.IfUsable(std::move(record), plan_);
  }

  const Table& table_;
  const Shard shard_;
  const KeyedRows* embeddings_;  // May be null.
  const ReadPlan& plan_;
  const DataContext& context_;
  std::optional<ParquetColumn> images_;
  std::optional<ParquetColumn> captions_;
  std::optional<ParquetFields> fields_;
  int64_t row_;
  int64_t position_;
};

class ParquetLayout : public Layout {
 public:
  ParquetLayout(std::vector<Table> tables, FileSplits splits, std::shared_ptr<const KeyedRows> embeddings,
                std::string location, const ReadPlan& plan, const DataContext& context)
      : tables_(std::move(tables)),
        splits_(std::move(splits)),
        embeddings_(std::move(embeddings)),
        location_(std::move(location)),
        plan_(plan),
        context_(context) {}

  std::string Describe() const override {
    int64_t rows = 0;
    for (const Table& table : tables_) rows += table.file->rows();
    return absl::StrCat(WithCommas(rows), " rows in ", tables_.size(), " Parquet file", tables_.size() == 1 ? "" : "s");
  }
  const ReadPlan& read_plan() const override { return plan_; }
  DataConfig::SplitRule SplitRule() const override { return splits_.Rule(); }

  std::vector<FrozenModel> Frozen() const override {
    return embeddings_ == nullptr ? Layout::Frozen() : MakersOf({embeddings_->stored()});
  }

  std::vector<Url> EmbeddingFiles() const override {
    return embeddings_ == nullptr ? std::vector<Url>() : embeddings_->files();
  }

  absl::Status Check() const override {
    return embeddings_ == nullptr ? absl::OkStatus() : embeddings_->stored().CheckMadeOf(*this, location_, context_);
  }

  std::vector<Shard> Shards(Split split) const override {
    std::vector<Shard> shards;
    for (const Shard& whole : Parts({})) {
      const Table& table = tables_[whole.file];
      int64_t begin = 0;
      for (const int64_t end : table.file->group_ends()) {
        Shard group = whole;
        group.id = Hash(whole.id, end);
        group.split = split;
        group.begin = std::exchange(begin, end);
        group.end = end;
        group.samples = table.splits.Count(split, group.begin, end);
        if (group.samples > 0) shards.push_back(group);
      }
    }
    return shards;
  }

  std::optional<int64_t> Size(Split split) const override {
    // Only the images tell their sizes, so the row groups are then counted or dealt out as tars are.
    if (context_.filter.needs_size()) return std::nullopt;
    int64_t rows = 0;
    for (const Table& table : tables_) rows += table.splits.Count(split, 0, table.file->rows());
    return rows;
  }

  absl::StatusOr<std::unique_ptr<ShardReader>> Open(const Shard& shard, int64_t position,
                                                    std::optional<uint64_t> /*order*/) const override {
    return std::make_unique<TableReader>(tables_[shard.file], shard, position, embeddings_.get(), plan_, context_);
  }

  std::vector<Shard> Parts(std::span<const double> /*cuts*/) const override {
    std::vector<Shard> parts;
    for (int64_t i = 0; i < std::ssize(tables_); ++i) {
      const ShardFile& source = tables_[i].source;
      parts.push_back({.name = source.url.name(),
                       .id = source.id,
                       .split_id = source.split_id,
                       .file = i,
                       .end = tables_[i].file->rows()});
    }
    return parts;
  }

  absl::StatusOr<DataPart> Stamp(const Shard& part, bool /*only_names*/) const override {
    return StampOfFiles({tables_[part.file].source.url}, context_.storage);
  }

  absl::StatusOr<uint64_t> Digest(const Shard& part) const override {
    return DigestOfFiles({tables_[part.file].source.url}, context_.storage);
  }

 private:
  const std::vector<Table> tables_;
  const FileSplits splits_;
  const std::shared_ptr<const KeyedRows> embeddings_;  // May be null.
  const std::string location_;
  const ReadPlan plan_;
  const DataContext& context_;
};

FileSplits AssignSplits(const DataConfig::Splits& config, const DataConfig::SplitRule& rule,
                        std::vector<Table>& tables) {
  std::vector<uint64_t> ids(tables.size());
  std::ranges::transform(tables, ids.begin(), [](const Table& table) { return table.source.split_id; });
  const FileSplits splits(ids, config, rule);
  for (Table& table : tables) {
    std::vector<Split> of_rows(splits.whole_files() ? 0 : table.file->rows());
    for (int64_t row = 0; row < std::ssize(of_rows); ++row)
      of_rows[row] = splits.Of(table.source.split_id, table.KeyOf(row));
    table.splits =
        splits.whole_files() ? RowSplits(splits.Of(table.source.split_id, "")) : RowSplits(std::move(of_rows));
  }
  return splits;
}

// Takes the rows that fail the filter's tests of fields out of each table's splits.
absl::Status SelectByFields(const DataConfig::Source& source, const DataContext& context, std::vector<Table>& tables) {
  const auto read = [&](int64_t part, const Storage& storage, const MetadataSource::Visit& visit) -> absl::Status {
    ASSIGN_OR_RETURN(const ParquetFile file, ParquetFile::Open(tables[part].source.url, storage));
    ParquetFields fields = ParquetFields::Named(file, context.filter.FieldsToRead());
    for (int64_t row = 0; row < file.rows(); ++row) {
      ASSIGN_OR_RETURN(const SampleMetadata metadata, fields.Read(row));
      visit(metadata, [&] { return absl::StrCat("row ", row, " of ", file.url()); });
    }
    return absl::OkStatus();
  };
  const MetadataSource rows = {
      .config = source, .holder = "a column", .other_fields = NumericColumns(*tables[0].file), .read = read};
  std::vector<int64_t> sizes(tables.size());
  std::ranges::transform(tables, sizes.begin(), [](const Table& table) { return table.file->rows(); });
  ASSIGN_OR_RETURN(auto passes, SelectSamples(rows, sizes, FilterScope::kFields, context));
  for (size_t i = 0; i < tables.size(); ++i) tables[i].splits.KeepOnly(std::move(passes[i]));
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<bool> HoldsImages(const Url& file, const DataContext& context) {
  const absl::StatusOr<ParquetFile> opened = ParquetFile::Open(file, context.storage);
  if (absl::IsInvalidArgument(opened.status())) return false;
  RETURN_IF_ERROR(opened.status());
  return FindImages(*opened, context.config).has_value();
}

absl::StatusOr<std::unique_ptr<Layout>> OpenParquetLayout(const DataConfig::Source& source, const SampleSpec& wanted,
                                                          const DataContext& context) {
  ReadPlan plan = {wanted};
  const absl::StatusOr<std::vector<ShardFile>> files = ListShardFiles(source.url(), ShardFormat::kParquet, context);
  RETURN_IF_ERROR(At("data.url", files.status()));
  ASSIGN_OR_RETURN(auto embeddings, OpenOnlyKeyedRows(source, "Parquet files of images", {}, context, plan));
  std::vector<Table> tables(files->size());
  RETURN_IF_ERROR(ForEachInParallel(std::ssize(tables), kWaitingThreads, [&](int64_t i) {
    tables[i].source = (*files)[i];
    return OpenTable(plan, context, tables[i]);
  }));
  for (const Column& column : tables[0].file->columns()) {
    if (column.kind == Column::Kind::kImage && column.name != tables[0].images->name)
      context.NoteUnread(absl::StrCat("the images in the column ", column.name,
                                      " are not read. data.picture_extension chooses the column"));
  }
  const FileSplits splits = AssignSplits(context.config.splits(), source.split_rule(), tables);
  if (context.filter.needs_fields()) RETURN_IF_ERROR(SelectByFields(source, context, tables));
  return std::make_unique<ParquetLayout>(std::move(tables), splits, std::move(embeddings), LocationOf(source), plan,
                                         context);
}

}  // namespace dalle2
