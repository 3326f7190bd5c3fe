// Local files, with errors that name the path.
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"

namespace dalle2 {

using Path = std::filesystem::path;

// "cannot VERB PATH: reason". It is bad input if the path is at fault, and a failure if the disk is.
absl::Status FileError(std::string_view verb, const Path& path, int error_number);

class File {
 public:
  static absl::StatusOr<File> OpenToRead(const Path& path);
  static absl::StatusOr<File> OpenToAppend(const Path& path);
  static absl::StatusOr<File> Create(const Path& path);

  File(File&& other) noexcept : path_(std::move(other.path_)), descriptor_(std::exchange(other.descriptor_, -1)) {}
  File& operator=(File&& other) noexcept;
  ~File();

  absl::StatusOr<int64_t> Size() const;
  // Reads exactly `size` bytes. Several threads may call it at once.
  absl::Status ReadAt(int64_t offset, int64_t size, void* out) const;
  absl::Status Write(std::string_view bytes);
  absl::Status Sync();

  const Path& path() const { return path_; }
  int descriptor() const { return descriptor_; }

 private:
  File(Path path, int descriptor) : path_(std::move(path)), descriptor_(descriptor) {}
  static absl::StatusOr<File> Open(const Path& path, int flags, std::string_view verb);

  Path path_;
  int descriptor_;
};

// Also reads pipes and files under /proc, which have no size.
absl::StatusOr<std::string> ReadFile(const Path& path);

// After a crash the file has its old contents or the new ones.
absl::Status WriteFileAtomically(const Path& path, std::string_view contents);

// Renames, and makes the new name survive a power cut.
absl::Status RenameDurably(const Path& from, const Path& to);

absl::Status MakeFolders(const Path& path);
absl::Status RemoveTree(const Path& path);
// The names in a folder, sorted.
absl::StatusOr<std::vector<std::string>> ListFolder(const Path& path);

// Calls `visit` for each entry, in no order, until it returns false. A link counts as what it leads to.
absl::Status VisitFolder(const Path& path, const std::function<bool(std::string_view name, bool is_folder)>& visit);

// Waits until no other process holds the lock of this name. It ends with the result, or with the process.
absl::StatusOr<File> WaitForLock(const Path& path);

// From now on `guard` runs before this process writes, renames or deletes a file. It may end the process.
void SetWriteGuard(void (*guard)());
// The functions above call this. Code that changes a run's files by other means should too.
void RunWriteGuard();

bool Exists(const Path& path);
bool IsFolder(const Path& path);
// Whether both exist and are one file, under whichever names.
bool IsSameFile(const Path& a, const Path& b);

}  // namespace dalle2
