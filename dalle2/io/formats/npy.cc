#include "dalle2/io/formats/npy.h"

#include <algorithm>
#include <cstring>
#include <functional>
#include <numeric>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "dalle2/base/logging.h"
#include "dalle2/base/status.h"
#include "dalle2/io/formats/file_kind.h"

namespace dalle2 {
namespace {

constexpr std::string_view kMagic = "\x93NUMPY";

int64_t Product(std::span<const int64_t> sizes) {
  return std::accumulate(sizes.begin(), sizes.end(), int64_t{1}, std::multiplies<>());
}

// The text after `'key':` in the header, which is a Python dict.
std::string_view After(std::string_view dict, std::string_view key) {
  const size_t colon = dict.find(':', dict.find(key));
  return colon == std::string_view::npos ? "" : absl::StripLeadingAsciiWhitespace(dict.substr(colon + 1));
}

absl::StatusOr<std::vector<int64_t>> ParseShape(std::string_view text) {
  absl::Status unreadable = BadInput("its header has no readable shape. Write it again with numpy.save.");
  if (!absl::ConsumePrefix(&text, "(")) return unreadable;
  std::vector<int64_t> shape;
  double elements = 1;
  for (const std::string_view size : absl::StrSplit(text.substr(0, text.find(')')), ',', absl::SkipWhitespace())) {
    if (!absl::SimpleAtoi(absl::StripSuffix(size, "L"), &shape.emplace_back()) || shape.back() < 0) return unreadable;
    elements *= static_cast<double>(std::max<int64_t>(shape.back(), 1));
  }
  if (elements > 1e15) return unreadable;
  return shape;
}

absl::StatusOr<NpyHeader> ParseHeader(std::string_view bytes) {
  if (bytes.substr(0, kMagic.size()) != kMagic.substr(0, bytes.size())) {
    const std::string_view kind = KindOfFile(bytes);
    return BadInput("it is not a .npy file", kind.empty() ? "" : ", but ", kind, ". Write it with numpy.save.");
  }
  absl::Status cut = absl::DataLossError("it is cut short inside its header. Write or copy it again.");
  if (bytes.size() < 12) return cut;
  const size_t length_bytes = bytes[6] == 1 ? 2 : 4;
  uint32_t length = 0;
  std::memcpy(&length, bytes.data() + 8, length_bytes);
  if (bytes.size() < 8 + length_bytes + length) return cut;
  const std::string_view dict = bytes.substr(8 + length_bytes, length);

  NpyHeader header{.data_offset = static_cast<int64_t>(8 + length_bytes + length)};
  const std::string_view type = After(dict, "descr").substr(0, 5);
  for (const int size : {2, 4, 8}) {
    if (type.size() == 5 && type.substr(1, 3) == absl::StrCat("<f", size)) header.item_bytes = size;
  }
  if (header.item_bytes == 0) {
    return BadInput("its type is ", type, ", not float16, float32 or float64. Save array.astype('<f4').");
  }
  header.fortran_order = After(dict, "fortran_order").starts_with("True");
  ASSIGN_OR_RETURN(header.shape, ParseShape(After(dict, "shape")));
  return header;
}

// In Fortran order the first index changes fastest.
std::string InCOrder(std::string_view bytes, std::span<const int64_t> shape, int item_bytes) {
  std::string reordered(bytes.size(), 0);
  for (int64_t from = 0; from < std::ssize(bytes) / item_bytes; ++from) {
    int64_t to = 0;
    int64_t rest = from;
    for (const int64_t size : shape) {
      to = to * size + rest % size;
      rest /= size;
    }
    bytes.copy(&reordered[to * item_bytes], item_bytes, from * item_bytes);
  }
  return reordered;
}

template <typename Stored>
std::vector<float> Convert(std::string_view bytes) {
  std::vector<float> values(bytes.size() / sizeof(Stored));
  for (size_t i = 0; i < values.size(); ++i) {
    Stored value;
    std::memcpy(&value, bytes.data() + i * sizeof(Stored), sizeof(Stored));
    values[i] = static_cast<float>(value);
  }
  return values;
}

// Older processors convert float16 in software.
[[gnu::target_clones("arch=x86-64-v3", "default")]] void Widen(std::string_view halves, size_t count, float* out) {
  for (size_t i = 0; i < count; ++i) {
    _Float16 value = 0;
    std::memcpy(&value, &halves[2 * i], 2);
    out[i] = value;
  }
}

std::vector<float> ToFloats(std::string_view bytes, int item_bytes) {
  if (item_bytes != 2) return item_bytes == 4 ? Convert<float>(bytes) : Convert<double>(bytes);
  std::vector<float> values(bytes.size() / 2);
  Widen(bytes, values.size(), values.data());
  return values;
}

}  // namespace

absl::StatusOr<NpyArray> DecodeNpy(std::string_view bytes) {
  ASSIGN_OR_RETURN(const NpyHeader header, ParseHeader(bytes));
  bytes.remove_prefix(header.data_offset);
  const int64_t size = Product(header.shape) * header.item_bytes;
  if (std::ssize(bytes) < size) return absl::DataLossError("it is cut short. Write or copy it again.");
  bytes = bytes.substr(0, size);
  if (!header.fortran_order) return NpyArray{header.shape, ToFloats(bytes, header.item_bytes)};
  return NpyArray{header.shape, ToFloats(InCOrder(bytes, header.shape, header.item_bytes), header.item_bytes)};
}

absl::StatusOr<NpyArray> ReadNpy(const Path& path) {
  ASSIGN_OR_RETURN(const std::string bytes, ReadFile(path));
  absl::StatusOr<NpyArray> array = DecodeNpy(bytes);
  if (!array.ok()) return At(path.string(), array.status());
  return array;
}

std::string FormatShape(std::span<const int64_t> shape) {
  return absl::StrCat("(", absl::StrJoin(shape, ", "), shape.size() == 1 ? ",)" : ")");
}

std::string EncodeNpyHeader(std::span<const int64_t> shape, int item_bytes) {
  std::string dict =
      absl::StrCat("{'descr': '<f", item_bytes, "', 'fortran_order': False, 'shape': ", FormatShape(shape), ", }");
  dict.append(63 - (10 + dict.size()) % 64, ' ').push_back('\n');  // The data starts at a multiple of 64.
  std::string bytes(kMagic);
  bytes += {1, 0, static_cast<char>(dict.size() % 256), static_cast<char>(dict.size() / 256)};
  return bytes.append(dict);
}

std::string EncodeNpy(std::span<const int64_t> shape, std::span<const float> values) {
  return EncodeNpyHeader(shape, 4).append(reinterpret_cast<const char*>(values.data()), values.size_bytes());
}

NpyRows::NpyRows(Url url, Storage storage, NpyHeader header, int64_t file_bytes)
    : url_(std::move(url)),
      storage_(std::move(storage)),
      header_(std::move(header)),
      row_bytes_(Product(std::span(header_.shape).subspan(1)) * header_.item_bytes),
      whole_rows_(header_.shape[0]) {
  const int64_t missing = header_.data_offset + whole_rows_ * row_bytes_ - file_bytes;
  if (file_bytes == 0 || missing <= 0 || row_bytes_ == 0) return;
  // In Fortran order, the file ends with the last value of each row.
  const int64_t bytes_at_end = header_.fortran_order ? header_.item_bytes : row_bytes_;
  whole_rows_ = std::max<int64_t>(whole_rows_ - (missing + bytes_at_end - 1) / bytes_at_end, 0);
}

absl::StatusOr<NpyRows> NpyRows::Open(const Url& url, const Storage& storage) {
  constexpr int64_t kUsualHeader = 256;
  constexpr int64_t kLongestHeader = 16384;  // NumPy itself refuses more than 10,000 bytes.
  ASSIGN_OR_RETURN(const std::optional<int64_t> size, storage.Size(url));
  absl::StatusOr<NpyHeader> header;
  for (const int64_t length : {kUsualHeader, kLongestHeader}) {
    ASSIGN_OR_RETURN(const std::string start, storage.Read(url, 0, length));
    header = ParseHeader(start);
    if (!absl::IsDataLoss(header.status())) break;
  }
  if (!header.ok()) return At(url.Shown(), header.status());
  if (header->shape.empty()) return BadInput(url, " holds one number. It must have a row for each sample.");
  if (header->fortran_order && !url.is_local()) {
    LOG_FIRST_N(WARNING, 1) << url.Shown()
                            << " is in Fortran order, so each block of rows needs a pass over the whole file. "
                            << "Set data.remote.cache_dir, or save numpy.ascontiguousarray(array).";
  }
  return NpyRows(url, storage, *std::move(header), size.value_or(0));
}

absl::StatusOr<std::string> NpyRows::ReadFortranRows(int64_t row, int64_t count) const {
  const int item_bytes = header_.item_bytes;
  const int64_t gap = (header_.shape[0] - count) * item_bytes;
  ASSIGN_OR_RETURN(const std::unique_ptr<Stream> stream, storage_.Open(url_, header_.data_offset + row * item_bytes));
  std::string columns;
  for (int64_t column = 0; column < row_bytes_ / item_bytes; ++column) {
    if (column > 0) RETURN_IF_ERROR(ReadUpTo(*stream, gap - stream->Skip(gap)).status());
    ASSIGN_OR_RETURN(const std::string values, ReadUpTo(*stream, count * item_bytes));
    columns += values;
  }
  if (std::ssize(columns) < count * row_bytes_) return "";
  std::vector<int64_t> shape = header_.shape;
  shape[0] = count;
  return InCOrder(columns, shape, item_bytes);
}

absl::StatusOr<std::string> NpyRows::ReadBytes(int64_t row, int64_t count) const {
  absl::StatusOr<std::string> bytes =
      header_.fortran_order ? ReadFortranRows(row, count)
                            : storage_.Read(url_, header_.data_offset + row * row_bytes_, count * row_bytes_);
  if (bytes.ok() && std::ssize(*bytes) < count * row_bytes_)
    return BadInput(url_, " is cut short: it ends before row ", row + count, ".");
  return bytes;
}

absl::StatusOr<std::vector<float>> NpyRows::Read(int64_t row, int64_t count) const {
  ASSIGN_OR_RETURN(const std::string bytes, ReadBytes(row, count));
  return ToFloats(bytes, header_.item_bytes);
}

absl::StatusOr<std::vector<float>> NpyRows::ReadBuffered(int64_t row) {
  const int64_t block_bytes = url_.is_local() && !header_.fortran_order ? 32 << 10 : 512 << 10;
  const int64_t block_rows = std::max<int64_t>(block_bytes / std::max<int64_t>(row_bytes_, 1), 1);
  const int64_t first_row = row - row % block_rows;
  if (blocks_[0].first_row != first_row) std::swap(blocks_[0], blocks_[1]);
  if (blocks_[0].first_row != first_row) {
    ASSIGN_OR_RETURN(std::string bytes, ReadBytes(first_row, std::min(block_rows, whole_rows_ - first_row)));
    blocks_[0] = {first_row, std::move(bytes)};
  }
  return ToFloats(std::string_view(blocks_[0].bytes).substr((row - first_row) * row_bytes_, row_bytes_),
                  header_.item_bytes);
}

}  // namespace dalle2
