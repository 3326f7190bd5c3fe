#include "dalle2/io/transport/file_cache.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <tuple>

#include "absl/strings/str_format.h"
#include "dalle2/base/hash.h"
#include "dalle2/base/logging.h"
#include "dalle2/base/status.h"

namespace dalle2 {
namespace {

namespace fs = std::filesystem;

// Nothing else in the folder is ever counted or deleted.
constexpr std::string_view kWhole = ".dalle2_copy";
constexpr std::string_view kPartial = ".dalle2_partial";

// Whoever writes a copy holds its lock, so one that can be locked was left by a kill.
absl::StatusOr<File> LockPartial(const Path& path) {
  ASSIGN_OR_RETURN(File file, File::OpenToAppend(path));
  if (flock(file.descriptor(), LOCK_EX | LOCK_NB) != 0) return absl::AlreadyExistsError("");
  struct stat opened{};
  struct stat named{};
  // The writer before may have renamed it just now.
  if (fstat(file.descriptor(), &opened) != 0 || stat(path.c_str(), &named) != 0 || opened.st_ino != named.st_ino) {
    return absl::AlreadyExistsError("");
  }
  return file;
}

// Deletes the copies that were used longest ago until `bytes` more fit, and says whether they do.
bool MakeRoom(const FileCache& cache, int64_t bytes) {
  std::vector<std::tuple<fs::file_time_type, int64_t, Path>> copies;
  for (const std::string& name : ListFolder(cache.folder).value_or(std::vector<std::string>())) {
    const Path path = cache.folder / name;
    std::error_code error;
    const auto size = static_cast<int64_t>(fs::file_size(path, error));
    if (error || (!name.ends_with(kWhole) && !name.ends_with(kPartial))) continue;
    if (name.ends_with(kWhole)) {
      copies.emplace_back(fs::last_write_time(path, error), size, path);
    } else if (const absl::StatusOr<File> abandoned = LockPartial(path); abandoned.ok() && fs::remove(path, error)) {
      continue;
    }
    bytes += size;
  }
  std::ranges::sort(copies);
  for (const auto& [time, size, path] : copies) {
    if (bytes > cache.most_bytes && unlink(path.c_str()) == 0) bytes -= size;
  }
  return bytes <= cache.most_bytes;
}

class CopyingStream : public Stream {
 public:
  CopyingStream(std::unique_ptr<Stream> remote, File copy, Path whole, FileCache cache)
      : remote_(std::move(remote)), copy_(std::move(copy)), whole_(std::move(whole)), cache_(std::move(cache)) {}
  CopyingStream(const CopyingStream&) = delete;
  CopyingStream& operator=(const CopyingStream&) = delete;
  ~CopyingStream() override { Drop(); }

  absl::StatusOr<int64_t> Read(std::span<char> out) override {
    ASSIGN_OR_RETURN(const int64_t count, remote_->Read(out));
    if (!copy_) return count;
    absl::Status status = copy_->Write({out.data(), static_cast<size_t>(count)});
    unchecked_ += count;
    if (count == 0 || unchecked_ > cache_.most_bytes / 256) {
      unchecked_ = 0;
      if (!MakeRoom(cache_, 0)) status.Update(Failure("the shards that are being read do not fit its limit."));
    }
    if (status.ok() && count == 0) status = copy_->Sync();
    if (status.ok() && count == 0) status = RenameDurably(copy_->path(), whole_);
    if (status.ok() && count == 0) copy_.reset();
    if (!status.ok()) {
      LOG_FIRST_N(WARNING, 1) << "a file is not kept in the cache: " << status.message();
      Drop();
    }
    return count;
  }

 private:
  void Drop() {
    if (copy_) unlink(copy_->path().c_str());
    copy_.reset();
  }

  std::unique_ptr<Stream> remote_;
  std::optional<File> copy_;
  Path whole_;
  FileCache cache_;
  int64_t unchecked_ = 0;
};

Path PathOfCopy(const Url& url, const FileInfo& info, const Path& folder, std::string_view extension) {
  const uint64_t version = Hash(info.bytes, info.stamp);
  return folder / absl::StrFormat("%016x%016x%s", Hash(version, url.text()), Hash(~version, url.text()), extension);
}

}  // namespace

std::unique_ptr<Stream> OpenCachedCopy(const Url& url, const FileInfo& info, const Path& folder, int64_t offset) {
  const Path whole = PathOfCopy(url, info, folder, kWhole);
  // A copy that lost its end, as in a crash of the node, is fetched again.
  std::error_code error;
  if (info.bytes > 0 && std::cmp_not_equal(fs::file_size(whole, error), info.bytes)) return nullptr;
  absl::StatusOr<std::unique_ptr<Stream>> copy = MakeFileTransport()->Open(Url(whole), offset, Transport::kToTheEnd);
  if (!copy.ok()) return nullptr;
  utimensat(AT_FDCWD, whole.c_str(), nullptr, 0);
  return *std::move(copy);
}

bool IsCopying(const Stream& stream) { return dynamic_cast<const CopyingStream*>(&stream) != nullptr; }

void RemoveCachedCopy(const Url& url, const FileInfo& info, const Path& folder) {
  unlink(PathOfCopy(url, info, folder, kWhole).c_str());
}

absl::StatusOr<std::unique_ptr<Stream>> CopyIntoCache(std::unique_ptr<Stream> remote, const Url& url,
                                                      const FileInfo& info, const FileCache& cache) {
  const Path whole = PathOfCopy(url, info, cache.folder, kWhole);
  RETURN_IF_ERROR(MakeFolders(cache.folder));
  absl::StatusOr<File> partial = LockPartial(PathOfCopy(url, info, cache.folder, kPartial));
  if (absl::IsInvalidArgument(partial.status())) return partial.status();
  if (!partial.ok() || ftruncate(partial->descriptor(), 0) != 0) return remote;
  return std::make_unique<CopyingStream>(std::move(remote), *std::move(partial), whole, cache);
}

}  // namespace dalle2
