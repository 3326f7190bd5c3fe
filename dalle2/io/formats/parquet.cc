#include "dalle2/io/formats/parquet.h"

#include "arrow/buffer.h"
#include "arrow/io/memory.h"
#include "dalle2/base/status.h"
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

}  // namespace

absl::Status ParquetText::Explain(const std::exception& error) const {
  RETURN_IF_ERROR(*read_status_);
  return BadInput(url_, " is not a whole Parquet file (", error.what(), "). Write or copy it again.");
}

absl::StatusOr<ParquetText> ParquetText::Open(const Url& url, const Storage& storage,
                                              const std::vector<std::string>& columns) {
  ASSIGN_OR_RETURN(const std::optional<int64_t> size, storage.Size(url));
  if (!size) return BadInput(url, " is missing.");
  ParquetText text;
  text.url_ = url;
  text.read_status_ = std::make_shared<absl::Status>();
  parquet::ReaderProperties properties;
  properties.enable_buffered_stream();
  properties.set_buffer_size(1 << 20);
  try {
    text.file_ = parquet::ParquetFileReader::Open(std::make_shared<StoredFile>(url, storage, *size, text.read_status_),
                                                  properties);
  } catch (const std::exception& error) {
    return text.Explain(error);
  }
  const parquet::SchemaDescriptor& schema = *text.file_->metadata()->schema();
  for (const std::string& name : columns) {
    const int column = schema.ColumnIndex(name);
    if (column < 0 || schema.Column(column)->physical_type() != parquet::Type::BYTE_ARRAY ||
        schema.Column(column)->max_repetition_level() > 0) {
      continue;
    }
    text.column_ = column;
    break;
  }
  return text;
}

int64_t ParquetText::rows() const { return file_->metadata()->num_rows(); }

void ParquetText::Seek(int64_t row) {
  if (row < row_ || row >= group_end_) {
    int group = -1;
    for (group_end_ = 0; group_end_ <= row; group_end_ += file_->metadata()->RowGroup(group)->num_rows()) {
      row_ = group_end_;
      ++group;
    }
    reader_ = file_->RowGroup(group)->Column(column_);
  }
  if (row > row_) static_cast<parquet::ByteArrayReader&>(*reader_).Skip(row - row_);
  row_ = row;
}

absl::StatusOr<std::vector<std::string>> ParquetText::Read(int64_t first, int64_t count) {
  std::vector<std::string> texts(count);
  try {
    for (int64_t i = 0; i < count; ++i, ++row_) {
      Seek(first + i);
      int16_t level = 0;
      parquet::ByteArray value;
      int64_t present = 0;
      if (static_cast<parquet::ByteArrayReader&>(*reader_).ReadBatch(1, &level, nullptr, &value, &present) != 1) {
        throw parquet::ParquetException("it has fewer rows than it says");
      }
      if (present == 1) texts[i] = std::string_view(value);
    }
  } catch (const std::exception& error) {
    return Explain(error);
  }
  return texts;
}

std::string EncodeParquet(const std::vector<std::pair<std::string, std::vector<std::string>>>& columns) {
  using parquet::schema::GroupNode;
  parquet::schema::NodeVector fields;
  for (const auto& [name, values] : columns) {
    fields.push_back(parquet::schema::PrimitiveNode::Make(name, parquet::Repetition::REQUIRED,
                                                          parquet::LogicalType::String(), parquet::Type::BYTE_ARRAY));
  }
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
  writer->Close();
  return sink->Finish().ValueOrDie()->ToString();
}

}  // namespace dalle2
