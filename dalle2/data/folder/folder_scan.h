// Walks a tree of images, and finds the caption of each.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "dalle2/data/layout.h"

namespace dalle2 {

// Millions of names, in little more memory than their letters. A name is known by its offset in `text`.
struct FolderScan {
  static constexpr uint64_t kNone = UINT64_MAX;

  struct Picture {
    double place;  // SplitPlace of its path.
    uint64_t name;
    uint64_t caption = kNone;  // The name of a file, or the caption itself.
    uint32_t folder;
    uint32_t caption_folder = 0;  // kInTable if `caption` is the caption itself.
  };
  static constexpr uint32_t kInTable = UINT32_MAX;

  // A folder or a table. While none has changed, the scan holds.
  struct Watched {
    uint64_t path;  // From the root. That of a folder ends in a slash, but for the root's.
    uint64_t stamp;
  };

  uint64_t Add(std::string_view name);
  std::string_view At(uint64_t offset) const { return &text[offset]; }

  std::string text;
  std::vector<Picture> pictures;      // By place.
  std::vector<Watched> watched;       // The folders come first.
  std::vector<uint64_t> unmatched;    // Rows of tables that name no image.
  std::vector<uint64_t> unread;       // What the user should know of files that are not read.
  std::vector<uint64_t> undecodable;  // Warnings about tables with bytes that do not decode.
};

// A hash that is the same for both spellings of an accent: macOS stores it after its letter, and a table has the two as
// one.
uint64_t PathKey(std::string_view path);

// Changes when the file or the folder does. 0 if that cannot be told.
uint64_t StampOf(const Url& url);

absl::StatusOr<FolderScan> ScanFolder(const Url& root, const DataContext& context);

}  // namespace dalle2
