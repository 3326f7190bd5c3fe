// A folder's scan, kept in a file outside the data. It is mapped, so the ranks of a node share its memory.
// The file is a cache: one of another format, or of a folder that has changed, is made anew.
#pragma once

#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "dalle2/data/folder/folder_scan.h"

namespace dalle2 {

class FolderIndex {
 public:
  // The index that is kept of `root`, if that still holds.
  static std::optional<FolderIndex> Find(const Url& root, const DataContext& context);
  // Makes one if there is none. Other processes wait for it.
  static absl::StatusOr<FolderIndex> Open(const Url& root, const DataContext& context);

  std::span<const FolderScan::Picture> pictures() const { return pictures_; }
  std::span<const FolderScan::Watched> watched() const { return watched_; }
  std::span<const uint64_t> unmatched() const { return unmatched_; }
  std::span<const uint64_t> undecodable() const { return undecodable_; }
  std::span<const uint64_t> unread() const { return unread_; }
  std::string_view Text(uint64_t offset) const { return text_.data() + offset; }
  // From the root.
  std::string PathOf(uint32_t folder, uint64_t name) const {
    return absl::StrCat(Text(watched_[folder].path), Text(name));
  }
  // Of the images' paths.
  uint64_t fingerprint() const { return fingerprint_; }

 private:
  FolderIndex() = default;
  explicit FolderIndex(FolderScan scan);
  static std::optional<FolderIndex> Map(const Path& path);
  absl::Status Write(const Path& path) const;

  std::shared_ptr<const void> memory_;
  std::span<const FolderScan::Picture> pictures_;
  std::span<const FolderScan::Watched> watched_;
  std::span<const uint64_t> unmatched_;
  std::span<const uint64_t> undecodable_;
  std::span<const uint64_t> unread_;
  std::span<const char> text_;
  uint64_t fingerprint_ = 0;
};

}  // namespace dalle2
