#include "dalle2/io/subfolder.h"

namespace dalle2 {

absl::Status MakeSubfolder(const Path& path) {
  std::error_code error;
  std::filesystem::create_directory(path, error);
  return error ? FileError("create the folder", path, error.value()) : absl::OkStatus();
}

}  // namespace dalle2
