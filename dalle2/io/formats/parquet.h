// Columns of text, of numbers or of images in Parquet files, through Arrow.
#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "dalle2/io/transport/storage.h"

namespace parquet {
class ColumnReader;
class FileMetaData;
class ParquetFileReader;
}  // namespace parquet

namespace dalle2 {

// A file's footer. It holds no open file, and any thread may use it.
class ParquetFile {
 public:
  struct Column {
    int index;
    std::string name;
    // kImage is `datasets`' Image feature, a struct of `bytes` and `path`. Text may be a list in each row.
    enum class Kind { kText, kBytes, kImage, kNumber, kOther } kind;
  };

  // `storage` must outlive the result.
  static absl::StatusOr<ParquetFile> Open(const Url& url, const Storage& storage);

  const Url& url() const { return url_; }
  int64_t rows() const { return group_ends_.empty() ? 0 : group_ends_.back(); }
  // The row after each row group.
  const std::vector<int64_t>& group_ends() const { return group_ends_; }
  const std::vector<Column>& columns() const { return columns_; }

  // The first of `names` that the file has as a column of text, in any case.
  std::optional<Column> FindText(const std::vector<std::string>& names) const;

 private:
  friend class ParquetColumn;
  ParquetFile() = default;

  Url url_;
  const Storage* storage_ = nullptr;
  int64_t bytes_ = 0;
  std::shared_ptr<parquet::FileMetaData> metadata_;
  std::vector<int64_t> group_ends_;
  std::vector<Column> columns_;
};

// Reads one column, a page at a time. Reading on from the last row costs nothing extra.
class ParquetColumn {
 public:
  ParquetColumn(ParquetFile file, const ParquetFile::Column& column) : file_(std::move(file)), column_(column.index) {}

  // The row's value, or the items of its list. A null gives none. A number comes as its shortest decimal text, so
  // a float32 that was written as 0.3 is 0.3, and a bool as 0 or 1.
  absl::StatusOr<std::vector<std::string>> Read(int64_t row);

 private:
  struct Value {
    bool starts_row;
    std::optional<std::string> bytes;
  };

  void OpenGroupOf(int64_t row);
  std::optional<Value> NextValue();
  std::vector<std::string> NextRow();

  ParquetFile file_;
  int column_;
  std::shared_ptr<absl::Status> read_status_ = std::make_shared<absl::Status>();
  std::shared_ptr<parquet::ParquetFileReader> file_reader_;
  std::shared_ptr<parquet::ColumnReader> reader_;
  std::optional<Value> ahead_;  // Only the next row's first value tells that a list has ended.
  int64_t row_ = 0;
  int64_t group_end_ = 0;
};

// A file of {name, values}. The columns have equal lengths, and their text is UTF-8.
std::string EncodeParquet(const std::vector<std::pair<std::string, std::vector<std::string>>>& columns,
                          const std::map<std::string, std::vector<double>>& numbers = {});

}  // namespace dalle2
