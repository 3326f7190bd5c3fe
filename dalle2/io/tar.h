// Tar archives as streams of files, through libarchive: GNU and PAX headers, plain or compressed, known by content.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "dalle2/io/file.h"

struct archive;

namespace dalle2 {

// A damaged or cut archive gives absl::DataLossError. Any other error is the file system's.
class TarReader {
 public:
  static absl::StatusOr<std::unique_ptr<TarReader>> Open(const Path& path);
  TarReader(const TarReader&) = delete;
  TarReader& operator=(const TarReader&) = delete;
  ~TarReader();

  // Moves to the next regular file and returns its name, or nothing at the archive's proper end.
  absl::StatusOr<std::optional<std::string>> Next();
  // The size and the contents of the file that Next named.
  int64_t size() const { return size_; }
  absl::StatusOr<std::string> Read();

 private:
  explicit TarReader(File file);
  absl::Status Error() const;

  File file_;
  archive* archive_;
  int64_t size_ = 0;
};

// An archive of {name, contents}. The same members always give the same bytes.
std::string EncodeTar(const std::vector<std::pair<std::string, std::string>>& members);

}  // namespace dalle2
