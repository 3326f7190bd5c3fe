#include "dalle2/io/formats/zip.h"

#include <archive.h>
#include <archive_entry.h>

#include <algorithm>
#include <memory>

#include "dalle2/base/status.h"

namespace dalle2 {

absl::StatusOr<std::map<std::string, std::string>> ReadZip(const Path& path) {
  ASSIGN_OR_RETURN(const File file, File::OpenToRead(path));
  ASSIGN_OR_RETURN(const int64_t file_size, file.Size());
  const std::unique_ptr<archive, decltype(&archive_read_free)> zip(archive_read_new(), archive_read_free);
  const auto damaged = [&] {
    const char* text = archive_error_string(zip.get());
    return absl::DataLossError(
        absl::StrCat(path.string(), " is not a whole zip archive: ", text == nullptr ? "it is cut short" : text, "."));
  };
  archive_read_support_format_zip_seekable(zip.get());
  if (archive_read_open_fd(zip.get(), file.descriptor(), 1 << 20) != ARCHIVE_OK) return damaged();

  std::map<std::string, std::string> files;
  archive_entry* entry = nullptr;
  for (int result = 0; (result = archive_read_next_header(zip.get(), &entry)) != ARCHIVE_EOF;) {
    if (result < ARCHIVE_WARN) return damaged();
    const char* name = archive_entry_pathname(entry);
    std::string& contents = files[name == nullptr ? "" : name];
    contents.reserve(std::clamp<int64_t>(archive_entry_size(entry), 0, file_size));
    const void* block = nullptr;
    size_t size = 0;
    la_int64_t offset = 0;
    while ((result = archive_read_data_block(zip.get(), &block, &size, &offset)) != ARCHIVE_EOF) {
      if (result != ARCHIVE_OK) return damaged();
      contents.append(static_cast<const char*>(block), size);
    }
  }
  return files;
}

}  // namespace dalle2
