// The metadata of a folder's images: each one's row of a metadata table, the .json beside it, and its header. None of
// that is in the folder's index, which would not notice a .json or an image that is edited in place.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "absl/status/statusor.h"
#include "dalle2/data/folder/folder_index.h"

namespace dalle2 {

class FolderMetadata {
 public:
  // Reads the tables and lists the folders. `context` must outlive the result.
  static absl::StatusOr<FolderMetadata> Open(const Url& root, const FolderIndex& index, const DataContext& context);

  // The upright size of the image at `path` from the root, by its header.
  static absl::StatusOr<SampleMetadata> SizeOf(const Url& root, const std::string& path, const DataContext& context);

  // Of the image at `path` from the root. Where the table and the .json both have a field, the table's counts.
  absl::StatusOr<SampleMetadata> ReadFields(const std::string& path, const Storage& storage) const;
  // Reads little more than the image's header. Without `upright`, width and height may be swapped.
  absl::Status ReadSize(const std::string& path, bool upright, const Storage& storage, SampleMetadata& metadata) const;

 private:
  FolderMetadata(Url root, const DataContext& context) : root_(std::move(root)), context_(&context) {}
  absl::Status AddJsonFilesOf(const std::string& folder);
  absl::Status AddTable(const std::string& path);
  absl::StatusOr<std::string> ReadOrEmpty(const Url& url, int64_t offset, int64_t most, const Storage& storage) const;

  Url root_;
  const DataContext* context_;
  // Both are by PathKey. A row is its names and values in turn, each ended by a zero byte.
  absl::flat_hash_map<uint64_t, std::string> rows_;
  absl::flat_hash_set<uint64_t> json_files_;
};

// Whether each image of the index passes data.filter.
absl::StatusOr<std::vector<bool>> SelectImages(const DataConfig::Source& source, const Url& root,
                                               const FolderIndex& index, const DataContext& context);

}  // namespace dalle2
