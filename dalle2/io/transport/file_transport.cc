#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>

#include "dalle2/base/status.h"
#include "dalle2/io/transport/transport.h"

namespace dalle2 {
namespace {

class FileStream : public Stream {
 public:
  FileStream(File file, int64_t offset, int64_t size) : file_(std::move(file)), offset_(offset), size_(size) {}

  absl::StatusOr<int64_t> Read(std::span<char> out) override {
    for (;;) {
      const ssize_t count = pread(file_.descriptor(), out.data(), out.size(), offset_);
      if (count < 0 && errno == EINTR) continue;
      if (count < 0) return FileError("read", file_.path(), errno);
      offset_ += count;
      return count;
    }
  }

  int64_t Skip(int64_t bytes) override {
    bytes = std::clamp<int64_t>(size_ - offset_, 0, bytes);
    offset_ += bytes;
    return bytes;
  }

 private:
  File file_;
  int64_t offset_;
  int64_t size_;
};

class FileTransport : public Transport {
 public:
  absl::StatusOr<std::unique_ptr<Stream>> Open(const Url& url, int64_t offset, int64_t /*length*/) const override {
    ASSIGN_OR_RETURN(File file, File::OpenToRead(url.text()));
    ASSIGN_OR_RETURN(const int64_t size, file.Size());
    return std::make_unique<FileStream>(std::move(file), offset, size);
  }

  absl::StatusOr<std::optional<FileInfo>> Stat(const Url& url) const override {
    struct stat info{};
    if (stat(url.text().c_str(), &info) == 0) {
      if (!S_ISREG(info.st_mode)) return std::nullopt;
      return FileInfo{info.st_size, static_cast<uint64_t>(info.st_mtim.tv_sec) * 1'000'000'000 + info.st_mtim.tv_nsec};
    }
    if (errno == ENOENT || errno == ENOTDIR) return std::nullopt;
    return FileError("read", url.text(), errno);
  }

  absl::StatusOr<std::vector<FolderEntry>> List(const Url& folder) const override {
    std::vector<FolderEntry> entries;
    RETURN_IF_ERROR(VisitFolder(folder.text(), [&](std::string_view name, bool is_folder) {
      entries.push_back({std::string(name), is_folder, {}});
      return true;
    }));
    return entries;
  }
};

}  // namespace

std::unique_ptr<Transport> MakeFileTransport() { return std::make_unique<FileTransport>(); }

}  // namespace dalle2
