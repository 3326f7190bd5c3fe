// Columns of text in Parquet files, through Arrow.
#pragma once

#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "dalle2/io/transport/storage.h"

namespace parquet {
class ColumnReader;
class ParquetFileReader;
}  // namespace parquet

namespace dalle2 {

class ParquetText {
 public:
  // Reads the first of `columns` that the file has. `storage` must outlive the result.
  static absl::StatusOr<ParquetText> Open(const Url& url, const Storage& storage,
                                          const std::vector<std::string>& columns);

  int64_t rows() const;
  bool has_column() const { return column_ >= 0; }

  // The `count` rows from `first` on. A null is "". Only that column of the row groups that hold them is read, and
  // reading on from the last call costs nothing extra.
  absl::StatusOr<std::vector<std::string>> Read(int64_t first, int64_t count);

 private:
  ParquetText() = default;
  absl::Status Explain(const std::exception& error) const;
  void Seek(int64_t row);

  Url url_;
  std::shared_ptr<absl::Status> read_status_;
  std::shared_ptr<parquet::ParquetFileReader> file_;
  int column_ = -1;
  std::shared_ptr<parquet::ColumnReader> reader_;
  int64_t row_ = 0;
  int64_t group_end_ = 0;
};

// A file of {name, values}. The columns have equal lengths, and are UTF-8.
std::string EncodeParquet(const std::vector<std::pair<std::string, std::vector<std::string>>>& columns);

}  // namespace dalle2
