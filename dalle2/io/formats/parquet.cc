#include "dalle2/io/formats/parquet.h"

#include <array>
#include <charconv>

#include "absl/strings/match.h"
#include "arrow/buffer.h"
#include "arrow/io/memory.h"
#include "dalle2/base/status.h"
#include "dalle2/io/formats/file_kind.h"
#include "parquet/api/reader.h"
#include "parquet/api/writer.h"

namespace dalle2 {
namespace {

// What Arrow needs of a file, read through Storage. Arrow throws on an error, so the real one is kept in `status`.
class StoredFile : public arrow::io::RandomAccessFile {
 public:
  StoredFile(Url url, const Storage& storage, int64_t size, std::shared_ptr<absl::Status> status)
      : url_(std::move(url)), storage_(storage), size_(size), status_(std::move(status)) {}

  arrow::Status Close() override { return arrow::Status::OK(); }
  bool closed() const override { return false; }
  arrow::Result<int64_t> GetSize() override { return size_; }
  arrow::Result<int64_t> Tell() const override { return position_; }

  arrow::Status Seek(int64_t position) override {
    position_ = position;
    return arrow::Status::OK();
  }

  arrow::Result<std::shared_ptr<arrow::Buffer>> Read(int64_t size) override {
    absl::StatusOr<std::string> bytes = storage_.Read(url_, position_, size);
    status_->Update(bytes.status());
    if (!bytes.ok()) return arrow::Status::IOError("");
    position_ += std::ssize(*bytes);
    return arrow::Buffer::FromString(*std::move(bytes));
  }

  arrow::Result<int64_t> Read(int64_t size, void* out) override {
    return Read(size).Map(
        [&](const auto& bytes) -> int64_t { return std::string_view(*bytes).copy(static_cast<char*>(out), size); });
  }

 private:
  Url url_;
  const Storage& storage_;
  int64_t size_;
  std::shared_ptr<absl::Status> status_;
  int64_t position_ = 0;
};

using Kind = ParquetFile::Column::Kind;

parquet::ReaderProperties Buffered() {
  parquet::ReaderProperties properties;
  properties.enable_buffered_stream();
  properties.set_buffer_size(1 << 20);
  return properties;
}

absl::Status Damaged(const Url& url, const std::exception& error) {
  return BadInput(url, " is not a whole Parquet file (", error.what(), "). Write or copy it again.");
}

// Dates and decimals are stored as integers too.
bool IsNumber(const parquet::ColumnDescriptor& leaf) {
  constexpr std::array kTypes = {parquet::Type::BOOLEAN, parquet::Type::INT32, parquet::Type::INT64,
                                 parquet::Type::FLOAT, parquet::Type::DOUBLE};
  return std::ranges::count(kTypes, leaf.physical_type()) > 0 && leaf.max_repetition_level() == 0 &&
         (leaf.logical_type()->is_none() || leaf.logical_type()->is_int());
}

// `path` is the leaf's, such as {"image", "bytes"} or {"captions", "list", "element"}.
Kind KindOf(const parquet::ColumnDescriptor& leaf, const std::vector<std::string>& path) {
  if (path.size() == 1 && IsNumber(leaf)) return Kind::kNumber;
  if (leaf.physical_type() != parquet::Type::BYTE_ARRAY) return Kind::kOther;
  if (path.size() == 1) return leaf.logical_type()->is_string() ? Kind::kText : Kind::kBytes;
  if (path.size() == 2 && path[1] == "bytes") return Kind::kImage;
  const bool is_list = path.size() == 3 && path[1] == "list" && leaf.max_repetition_level() == 1;
  return is_list ? Kind::kText : Kind::kOther;
}

template <typename Number>
std::string AsText(Number number) {
  std::array<char, 32> text{};
  return {text.data(), std::to_chars(text.data(), text.data() + text.size(), +number).ptr};
}

std::string AsText(parquet::ByteArray bytes) { return std::string(std::string_view(bytes)); }

bool IsUnsigned(const parquet::ColumnDescriptor& leaf) { return leaf.sort_order() == parquet::SortOrder::UNSIGNED; }

// Returns false at the end of the row group. A null leaves `text` empty.
template <typename Type>
bool ReadValue(parquet::ColumnReader& reader, int16_t& repetition, std::optional<std::string>& text) {
  using Stored = typename Type::c_type;
  int16_t definition = 0;
  Stored value{};
  int64_t present = 0;
  auto& typed = static_cast<parquet::TypedColumnReader<Type>&>(reader);
  if (typed.ReadBatch(1, &definition, &repetition, &value, &present) != 1) return false;
  if (present == 1) text = AsText(value);
  if constexpr (std::signed_integral<Stored>) {
    if (present == 1 && IsUnsigned(*reader.descr())) text = AsText(static_cast<std::make_unsigned_t<Stored>>(value));
  }
  return true;
}

auto* ValueReaderFor(parquet::Type::type type) {
  switch (type) {
    case parquet::Type::BOOLEAN:
      return ReadValue<parquet::BooleanType>;
    case parquet::Type::INT32:
      return ReadValue<parquet::Int32Type>;
    case parquet::Type::INT64:
      return ReadValue<parquet::Int64Type>;
    case parquet::Type::FLOAT:
      return ReadValue<parquet::FloatType>;
    case parquet::Type::DOUBLE:
      return ReadValue<parquet::DoubleType>;
    default:
      return ReadValue<parquet::ByteArrayType>;
  }
}

}  // namespace

absl::StatusOr<ParquetFile> ParquetFile::Open(const Url& url, const Storage& storage) {
  ASSIGN_OR_RETURN(const std::optional<int64_t> size, storage.Size(url));
  if (!size) return BadInput(url, " is missing.");
  ParquetFile file;
  file.url_ = url;
  file.storage_ = &storage;
  file.bytes_ = *size;
  const auto read_status = std::make_shared<absl::Status>();
  try {
    file.metadata_ = parquet::ReadMetaData(std::make_shared<StoredFile>(url, storage, *size, read_status));
    for (int group = 0; group < file.metadata_->num_row_groups(); ++group)
      file.group_ends_.push_back(file.rows() + file.metadata_->RowGroup(group)->num_rows());
  } catch (const std::exception& error) {
    RETURN_IF_ERROR(*read_status);
    ASSIGN_OR_RETURN(const std::string start, storage.Read(url, 0, 32));
    if (const std::string_view kind = KindOfFile(start); !kind.empty() && !start.starts_with("PAR1"))
      return BadInput(url, " is not a Parquet file, but ", kind, ".");
    return Damaged(url, error);
  }
  const parquet::SchemaDescriptor& schema = *file.metadata_->schema();
  for (int i = 0; i < schema.num_columns(); ++i) {
    const std::vector<std::string> path = schema.Column(i)->path()->ToDotVector();
    if (file.columns_.empty() || file.columns_.back().name != path[0])
      file.columns_.push_back({i, path[0], Kind::kOther});
    if (const Kind kind = KindOf(*schema.Column(i), path); kind != Kind::kOther)
      file.columns_.back() = {i, path[0], kind};
  }
  return file;
}

std::optional<ParquetFile::Column> ParquetFile::FindText(const std::vector<std::string>& names) const {
  for (const std::string& name : names) {
    for (const Column& column : columns_) {
      const bool is_text = column.kind == Kind::kText || column.kind == Kind::kBytes;
      if (is_text && absl::EqualsIgnoreCase(column.name, name)) return column;
    }
  }
  return std::nullopt;
}

void ParquetColumn::OpenGroupOf(int64_t row) {
  if (file_reader_ == nullptr) {
    const auto source = std::make_shared<StoredFile>(file_.url_, *file_.storage_, file_.bytes_, read_status_);
    file_reader_ = parquet::ParquetFileReader::Open(source, Buffered(), file_.metadata_);
  }
  const std::vector<int64_t>& ends = file_.group_ends_;
  const auto group = static_cast<int>(std::ranges::upper_bound(ends, row) - ends.begin());
  group_end_ = ends.at(group);
  row_ = group == 0 ? 0 : ends[group - 1];
  reader_ = file_reader_->RowGroup(group)->Column(column_);
  ahead_ = NextValue();
}

std::optional<ParquetColumn::Value> ParquetColumn::NextValue() {
  int16_t repetition = 0;
  std::optional<std::string> text;
  const auto read = ValueReaderFor(reader_->type());
  if (!read(*reader_, repetition, text)) return std::nullopt;
  return Value{repetition == 0, std::move(text)};
}

std::vector<std::string> ParquetColumn::NextRow() {
  if (!ahead_) throw parquet::ParquetException("it has fewer rows than it says");
  std::vector<std::string> items;
  do {
    if (ahead_->bytes) items.push_back(*std::move(ahead_->bytes));
    ahead_ = NextValue();
  } while (ahead_ && !ahead_->starts_row);
  ++row_;
  return items;
}

absl::StatusOr<std::vector<std::string>> ParquetColumn::Read(int64_t row) {
  try {
    if (row < row_ || row >= group_end_) OpenGroupOf(row);
    while (row_ < row) NextRow();
    return NextRow();
  } catch (const std::bad_alloc&) {
    throw;
  } catch (const std::exception& error) {
    RETURN_IF_ERROR(*read_status_);
    return Damaged(file_.url_, error);
  }
}

std::string EncodeParquet(const std::vector<std::pair<std::string, std::vector<std::string>>>& columns,
                          const std::map<std::string, std::vector<double>>& numbers) {
  using parquet::schema::GroupNode;
  parquet::schema::NodeVector fields;
  for (const auto& [name, values] : columns) {
    fields.push_back(parquet::schema::PrimitiveNode::Make(name, parquet::Repetition::REQUIRED,
                                                          parquet::LogicalType::String(), parquet::Type::BYTE_ARRAY));
  }
  for (const auto& [name, values] : numbers)
    fields.push_back(parquet::schema::PrimitiveNode::Make(name, parquet::Repetition::REQUIRED, parquet::Type::DOUBLE));
  const auto sink = arrow::io::BufferOutputStream::Create().ValueOrDie();
  const auto writer = parquet::ParquetFileWriter::Open(
      sink, std::static_pointer_cast<GroupNode>(GroupNode::Make("schema", parquet::Repetition::REQUIRED, fields)),
      parquet::WriterProperties::Builder().compression(parquet::Compression::SNAPPY)->build());
  parquet::RowGroupWriter* group = writer->AppendRowGroup();
  for (const auto& [name, values] : columns) {
    const std::vector<parquet::ByteArray> views(values.begin(), values.end());
    static_cast<parquet::ByteArrayWriter*>(group->NextColumn())
        ->WriteBatch(std::ssize(views), nullptr, nullptr, views.data());
  }
  for (const auto& [name, values] : numbers) {
    static_cast<parquet::DoubleWriter*>(group->NextColumn())
        ->WriteBatch(std::ssize(values), nullptr, nullptr, values.data());
  }
  writer->Close();
  return sink->Finish().ValueOrDie()->ToString();
}

}  // namespace dalle2
