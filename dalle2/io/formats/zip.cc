#include "dalle2/io/formats/zip.h"

#include <zip.h>

#include "dalle2/base/status.h"

namespace dalle2 {
namespace {

absl::Status Damaged(std::string_view why) {
  return absl::DataLossError(absl::StrCat("it is not a whole zip archive: ", why, "."));
}

}  // namespace

absl::StatusOr<ZipFile> ZipFile::Open(const Path& path) {
  ASSIGN_OR_RETURN(const File file, File::OpenToRead(path));
  ASSIGN_OR_RETURN(const int64_t bytes, file.Size());
  zip* archive = zip_open(path.c_str(), ZIP_RDONLY, nullptr);
  if (archive == nullptr) return Damaged("it is cut short, or its index is damaged");
  return ZipFile({archive, zip_discard}, bytes);
}

std::vector<std::string> ZipFile::Names() const {
  std::vector<std::string> names;
  for (int64_t i = 0; i < zip_get_num_entries(archive_.get(), 0); ++i) {
    if (const char* name = zip_get_name(archive_.get(), i, ZIP_FL_ENC_RAW)) names.emplace_back(name);
  }
  return names;
}

absl::StatusOr<std::string> ZipFile::Read(const std::string& name) const {
  zip_stat_t entry;
  if (zip_stat(archive_.get(), name.c_str(), 0, &entry) != 0) return Damaged(absl::StrCat(name, " is missing"));
  // A header can claim any size. Deflate shrinks by a factor of 1,032 at most.
  const bool is_stored = entry.comp_method == ZIP_CM_STORE;
  if (entry.size / (is_stored ? 1 : 1032) > static_cast<uint64_t>(bytes_)) return Damaged("it is cut short");
  const std::unique_ptr<zip_file_t, decltype(&zip_fclose)> member(zip_fopen_index(archive_.get(), entry.index, 0),
                                                                  zip_fclose);
  if (member == nullptr) return Damaged(zip_strerror(archive_.get()));
  std::string contents(entry.size, 0);
  if (zip_fread(member.get(), contents.data(), contents.size()) != std::ssize(contents))
    return Damaged(absl::StrCat(name, " is cut short"));
  // libzip compares the checksum when it meets the end. After set_crc32_options(False), torch.save writes 0 for it.
  char end = 0;
  if (entry.crc != 0 && zip_fread(member.get(), &end, 1) != 0)
    return Damaged(absl::StrCat(name, " does not match its checksum"));
  return contents;
}

}  // namespace dalle2
