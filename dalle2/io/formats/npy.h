// NumPy's .npy files of float16, float32 or float64, read as float32.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "dalle2/io/file.h"
#include "dalle2/io/transport/storage.h"

namespace dalle2 {

struct NpyArray {
  std::vector<int64_t> shape;
  std::vector<float> values;
};

absl::StatusOr<NpyArray> DecodeNpy(std::string_view bytes);
absl::StatusOr<NpyArray> ReadNpy(const Path& path);
std::string EncodeNpy(std::span<const int64_t> shape, std::span<const float> values);
// What comes before the values, if each is a float of `item_bytes`.
std::string EncodeNpyHeader(std::span<const int64_t> shape, int item_bytes);

// "(8, 64)", as NumPy prints a shape.
std::string FormatShape(std::span<const int64_t> shape);

struct NpyHeader {
  std::vector<int64_t> shape;
  int item_bytes = 0;
  int64_t data_offset = 0;
  bool fortran_order = false;
};

// Reads rows of a file that may be large or remote, and may end early. It holds no open file.
class NpyRows {
 public:
  // A file that is cut inside its header gives absl::DataLossError.
  static absl::StatusOr<NpyRows> Open(const Url& url, const Storage& storage);

  const std::vector<int64_t>& shape() const { return header_.shape; }
  // Fewer than shape()[0] if the file ends early.
  int64_t whole_rows() const { return whole_rows_; }
  absl::StatusOr<std::vector<float>> Read(int64_t row, int64_t count = 1) const;
  // For rows that come roughly in order. It keeps the last two blocks of rows, so that few rows need a request.
  absl::StatusOr<std::vector<float>> ReadBuffered(int64_t row);

 private:
  struct Block {
    int64_t first_row = -1;
    std::string bytes;
  };

  NpyRows(Url url, Storage storage, NpyHeader header, int64_t file_bytes);
  // In C order.
  absl::StatusOr<std::string> ReadBytes(int64_t row, int64_t count) const;
  absl::StatusOr<std::string> ReadFortranRows(int64_t row, int64_t count) const;

  Url url_;
  Storage storage_;

  NpyHeader header_;
  int64_t row_bytes_;
  int64_t whole_rows_;
  std::array<Block, 2> blocks_;  // The one that was used last comes first.
};

}  // namespace dalle2
