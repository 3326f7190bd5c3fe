#include "dalle2/io/formats/tar.h"

#include <archive.h>
#include <archive_entry.h>

#include <algorithm>

#include "dalle2/base/logging.h"
#include "dalle2/base/status.h"
#include "dalle2/io/formats/file_kind.h"

namespace dalle2 {

TarReader::TarReader(std::unique_ptr<Stream> stream)
    : stream_(std::move(stream)), block_(128 << 10), archive_(archive_read_new()) {}

TarReader::~TarReader() { archive_read_free(archive_); }

absl::StatusOr<std::unique_ptr<TarReader>> TarReader::Open(std::unique_ptr<Stream> stream) {
  std::unique_ptr<TarReader> reader(new TarReader(std::move(stream)));
  archive_read_support_format_tar(reader->archive_);
  archive_read_support_format_empty(reader->archive_);
  // Otherwise all that follows a run of zeros would be dropped in silence, as after `cat a.tar b.tar`.
  archive_read_set_format_option(reader->archive_, "tar", "read_concatenated_archives", "1");
  // Only filters that are built in: the others would run a program from the host.
  archive_read_support_filter_gzip(reader->archive_);
  archive_read_support_filter_bzip2(reader->archive_);
  archive_read_support_filter_xz(reader->archive_);
  archive_read_support_filter_zstd(reader->archive_);
  const auto read = [](archive*, void* owner, const void** data) -> la_ssize_t {
    TarReader& self = *static_cast<TarReader*>(owner);
    const absl::StatusOr<int64_t> count = self.stream_->Read(self.block_);
    self.stream_status_.Update(count.status());
    if (!self.kind_ && count.ok()) self.kind_ = KindOfFile({self.block_.data(), static_cast<size_t>(*count)});
    *data = self.block_.data();
    return count.value_or(-1);
  };
  const auto skip = [](archive*, void* owner, la_int64_t bytes) -> la_int64_t {
    return static_cast<TarReader*>(owner)->stream_->Skip(bytes);
  };
  if (archive_read_open2(reader->archive_, reader.get(), nullptr, read, skip, nullptr) != ARCHIVE_OK)
    return reader->Error();
  return reader;
}

// A disk or a server that fails must not pass for a short archive, or the run would depend on the network.
absl::Status TarReader::Error() const {
  RETURN_IF_ERROR(stream_status_);
  if (kind_ && !kind_->empty()) return absl::DataLossError(absl::StrCat("it is not a tar, but ", *kind_));
  const char* text = archive_error_string(archive_);
  return absl::DataLossError(text == nullptr ? "it is cut short" : text);
}

absl::StatusOr<std::optional<std::string>> TarReader::Next() {
  for (;;) {
    archive_entry* entry = nullptr;
    const int result = archive_read_next_header(archive_, &entry);
    RETURN_IF_ERROR(stream_status_);
    if (result == ARCHIVE_EOF) {
      // libarchive accepts a missing end marker, which is the only sign of a cut between two members.
      if (archive_filter_bytes(archive_, 0) > archive_read_header_position(archive_)) return std::nullopt;
      return absl::DataLossError("it has no end marker, so it was cut short");
    }
    if (result != ARCHIVE_OK && result != ARCHIVE_WARN) return Error();
    const char* name = archive_entry_pathname(entry);
    if (name == nullptr) name = archive_entry_pathname_utf8(entry);
    if (archive_entry_filetype(entry) != AE_IFREG || name == nullptr) continue;
    size_ = archive_entry_size(entry);
    return name;
  }
}

absl::StatusOr<std::string> TarReader::Read(int64_t most) {
  const int64_t wanted = std::min(size_, most);
  std::string contents;
  for (int64_t done = 0; done < wanted;) {
    // A header can claim any size, so memory is taken as the bytes come.
    if (done == std::ssize(contents)) contents.resize(std::min(wanted, std::max<int64_t>(4 * done, 1 << 20)));
    const la_ssize_t count = archive_read_data(archive_, contents.data() + done, contents.size() - done);
    if (count <= 0) return Error();
    done += count;
  }
  return contents;
}

std::string EncodeTar(const std::vector<std::pair<std::string, std::string>>& members) {
  std::string bytes;
  archive* writer = archive_write_new();
  archive_write_set_format_pax_restricted(writer);
  const auto append = [](archive*, void* out, const void* data, size_t size) -> la_ssize_t {
    static_cast<std::string*>(out)->append(static_cast<const char*>(data), size);
    return static_cast<la_ssize_t>(size);
  };
  CHECK_EQ(archive_write_open(writer, &bytes, nullptr, append, nullptr), ARCHIVE_OK);
  for (const auto& [name, contents] : members) {
    archive_entry* entry = archive_entry_new();
    archive_entry_set_pathname(entry, name.c_str());
    archive_entry_set_mode(entry, AE_IFREG | 0644);
    archive_entry_set_size(entry, std::ssize(contents));
    CHECK_GE(archive_write_header(writer, entry), ARCHIVE_WARN) << archive_error_string(writer);
    CHECK_EQ(archive_write_data(writer, contents.data(), contents.size()), std::ssize(contents));
    archive_entry_free(entry);
  }
  CHECK_EQ(archive_write_free(writer), ARCHIVE_OK);
  return bytes;
}

}  // namespace dalle2
