// Zip archives, through libzip. Members are read one at a time, in any order, by one thread.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "dalle2/io/file.h"

struct zip;

namespace dalle2 {

// Damage gives absl::DataLossError.
class ZipFile {
 public:
  static absl::StatusOr<ZipFile> Open(const Path& path);

  std::vector<std::string> Names() const;
  // It verifies the checksum, if the member has one.
  absl::StatusOr<std::string> Read(const std::string& name) const;

 private:
  ZipFile(std::shared_ptr<zip> archive, int64_t bytes) : archive_(std::move(archive)), bytes_(bytes) {}

  std::shared_ptr<zip> archive_;
  int64_t bytes_;
};

}  // namespace dalle2
