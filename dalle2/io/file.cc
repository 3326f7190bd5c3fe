#include "dalle2/io/file.h"

#include <dirent.h>
#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cerrno>
#include <memory>
#include <system_error>

#include "dalle2/base/status.h"

namespace dalle2 {
namespace {

std::atomic<void (*)()> write_guard = nullptr;

}  // namespace

void SetWriteGuard(void (*guard)()) { write_guard = guard; }

void RunWriteGuard() {
  if (const auto guard = write_guard.load()) guard();
}

absl::Status FileError(std::string_view verb, const Path& path, int error_number) {
  const std::string text =
      absl::StrCat("cannot ", verb, " ", path.string(), ": ", std::generic_category().message(error_number), ".");
  constexpr std::array kPathErrors = {ENOENT, ENOTDIR, EISDIR, EACCES, EPERM, EROFS, EEXIST, ELOOP, ENAMETOOLONG};
  return std::ranges::count(kPathErrors, error_number) > 0 ? BadInput(text) : Failure(text);
}

absl::StatusOr<File> File::Open(const Path& path, int flags, std::string_view verb) {
  if (flags != O_RDONLY) RunWriteGuard();
  const int descriptor = open(path.c_str(), flags | O_CLOEXEC, 0666);
  if (descriptor < 0) return FileError(verb, path, errno);
  return File(path, descriptor);
}

absl::StatusOr<File> File::OpenToRead(const Path& path) { return Open(path, O_RDONLY, "read"); }
absl::StatusOr<File> File::OpenToAppend(const Path& path) { return Open(path, O_WRONLY | O_CREAT | O_APPEND, "write"); }
absl::StatusOr<File> File::Create(const Path& path) { return Open(path, O_WRONLY | O_CREAT | O_TRUNC, "write"); }

File& File::operator=(File&& other) noexcept {
  std::swap(path_, other.path_);
  std::swap(descriptor_, other.descriptor_);
  return *this;
}

File::~File() {
  if (descriptor_ >= 0) close(descriptor_);
}

absl::StatusOr<int64_t> File::Size() const {
  struct stat info{};
  if (fstat(descriptor_, &info) != 0) return FileError("read", path_, errno);
  return info.st_size;
}

absl::Status File::ReadAt(int64_t offset, int64_t size, void* out) const {
  for (int64_t done = 0; done < size;) {
    const ssize_t count = pread(descriptor_, static_cast<char*>(out) + done, size - done, offset + done);
    if (count == 0) return BadInput(path_.string(), " is cut short: it ends before byte ", offset + size, ".");
    if (count < 0 && errno != EINTR) return FileError("read", path_, errno);
    done += std::max<ssize_t>(count, 0);
  }
  return absl::OkStatus();
}

absl::Status File::Write(std::string_view bytes) {
  while (!bytes.empty()) {
    RunWriteGuard();
    const ssize_t count = write(descriptor_, bytes.data(), bytes.size());
    if (count < 0 && errno != EINTR) return FileError("write", path_, errno);
    bytes.remove_prefix(std::max<ssize_t>(count, 0));
  }
  return absl::OkStatus();
}

absl::Status File::Sync() {
  // EINVAL: this file system has nothing to sync, as some say of folders.
  return fsync(descriptor_) == 0 || errno == EINVAL ? absl::OkStatus() : FileError("write", path_, errno);
}

absl::StatusOr<std::string> ReadFile(const Path& path) {
  ASSIGN_OR_RETURN(const File file, File::OpenToRead(path));
  std::string contents;
  std::array<char, 65536> buffer;
  while (const ssize_t count = read(file.descriptor(), buffer.data(), buffer.size())) {
    if (count < 0 && errno != EINTR) return FileError("read", path, errno);
    contents.append(buffer.data(), std::max<ssize_t>(count, 0));
  }
  return contents;
}

absl::Status WriteFileAtomically(const Path& path, std::string_view contents) {
  const Path partial = path.parent_path() / absl::StrCat(".", path.filename().string(), ".partial");
  const absl::Status status = [&]() -> absl::Status {
    ASSIGN_OR_RETURN(File file, File::Create(partial));
    RETURN_IF_ERROR(file.Write(contents));
    RETURN_IF_ERROR(file.Sync());
    return RenameDurably(partial, path);
  }();
  if (!status.ok()) unlink(partial.c_str());
  return status;
}

absl::Status RenameDurably(const Path& from, const Path& to) {
  RunWriteGuard();
  if (rename(from.c_str(), to.c_str()) != 0) return FileError("create", to, errno);
  ASSIGN_OR_RETURN(File folder, File::OpenToRead(to.has_parent_path() ? to.parent_path() : "."));
  return folder.Sync();
}

absl::Status MakeFolders(const Path& path) {
  RunWriteGuard();
  std::error_code error;
  if (!path.empty()) std::filesystem::create_directories(path, error);
  return error ? FileError("create the folder", path, error.value()) : absl::OkStatus();
}

absl::Status RemoveTree(const Path& path) {
  RunWriteGuard();
  std::error_code error;
  std::filesystem::remove_all(path, error);
  return error ? FileError("delete", path, error.value()) : absl::OkStatus();
}

absl::Status VisitFolder(const Path& path, const std::function<bool(std::string_view, bool)>& visit) {
  const std::unique_ptr<DIR, int (*)(DIR*)> folder(opendir(path.empty() ? "." : path.c_str()), closedir);
  while (folder != nullptr) {
    errno = 0;
    const dirent* entry = readdir(folder.get());
    if (entry == nullptr) break;
    const std::string_view name = entry->d_name;
    if (name == "." || name == "..") continue;
    const bool unknown = entry->d_type == DT_LNK || entry->d_type == DT_UNKNOWN;
    if (!visit(name, unknown ? IsFolder(path / name) : entry->d_type == DT_DIR)) return absl::OkStatus();
  }
  return errno == 0 ? absl::OkStatus() : FileError("list the folder", path, errno);
}

absl::StatusOr<std::vector<std::string>> ListFolder(const Path& path) {
  std::vector<std::string> names;
  RETURN_IF_ERROR(VisitFolder(path, [&](std::string_view name, bool /*is_folder*/) {
    names.emplace_back(name);
    return true;
  }));
  std::ranges::sort(names);
  return names;
}

absl::StatusOr<File> WaitForLock(const Path& path) {
  RETURN_IF_ERROR(MakeFolders(path.parent_path()));
  ASSIGN_OR_RETURN(File file, File::OpenToAppend(path));
  // A file system without locks gives another error, and then each process does the work for itself.
  while (flock(file.descriptor(), LOCK_EX) != 0 && errno == EINTR) {
  }
  return file;
}

bool Exists(const Path& path) {
  std::error_code error;
  return std::filesystem::exists(path, error);
}

bool IsFolder(const Path& path) {
  std::error_code error;
  return std::filesystem::is_directory(path, error);
}

bool IsSameFile(const Path& a, const Path& b) {
  std::error_code error;
  return std::filesystem::equivalent(a, b, error);
}

}  // namespace dalle2
