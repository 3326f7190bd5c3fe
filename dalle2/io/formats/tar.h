// Tar archives as streams of files, through libarchive: GNU and PAX headers, plain or compressed, known by content.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "dalle2/io/transport/transport.h"

struct archive;

namespace dalle2 {

// A damaged or cut archive gives absl::DataLossError. Any other error is the stream's.
class TarReader {
 public:
  static absl::StatusOr<std::unique_ptr<TarReader>> Open(std::unique_ptr<Stream> stream);
  TarReader(const TarReader&) = delete;
  TarReader& operator=(const TarReader&) = delete;
  ~TarReader();

  // Moves to the next regular file and returns its name, or nothing at the archive's proper end.
  absl::StatusOr<std::optional<std::string>> Next();
  // The size of the file that Next named, and up to `most` bytes of it.
  int64_t size() const { return size_; }
  absl::StatusOr<std::string> Read(int64_t most);

 private:
  explicit TarReader(std::unique_ptr<Stream> stream);
  absl::Status Error() const;

  std::unique_ptr<Stream> stream_;
  absl::Status stream_status_;
  std::vector<char> block_;
  archive* archive_;
  int64_t size_ = 0;
  std::optional<std::string_view> kind_;  // What the first bytes look like, if not like a tar.
};

// An archive of {name, contents}. The same members always give the same bytes.
std::string EncodeTar(const std::vector<std::pair<std::string, std::string>>& members);

}  // namespace dalle2
