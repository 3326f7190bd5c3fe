// Patterns of file names, and the numbers and extensions in them.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "dalle2/io/transport/storage.h"

namespace dalle2 {

// "img_emb_" + "00012" + ".npy": a name around its last run of digits before the extension.
struct NumberedName {
  std::string before;
  int64_t number;
  int width;
  std::string after;
  int64_t total = 0;  // Of the series, if the name gives it.

  std::string With(int64_t other) const;
};
std::optional<NumberedName> SplitLastNumber(std::string_view name);
// The same, but "train-00001-of-00003.tar" is number 1 of 3.
std::optional<NumberedName> SplitNumber(std::string_view name);

// These know a name in any case, and pass over hidden files.
bool IsTarName(std::string_view name);
bool IsParquetName(std::string_view name);
bool IsImageName(std::string_view name);
bool IsPictureExtension(std::string_view extension);
bool IsTiffOrGif(std::string_view extension);

// Expands {00..12} and {a,b}, which may be nested. An open range, {07..}, counts up to the largest number among the
// files that exist.
absl::StatusOr<std::vector<Url>> ExpandBraces(const Url& pattern, const Storage& storage);

// The files that match, sorted. Only * is special, and in a remote name only in the last part.
absl::StatusOr<std::vector<Url>> Glob(const Url& pattern, const Storage& storage);

// The files of a folder that end in a number and `extension`, by that number. Where it holds several series,
// `usual_prefix` picks one. With `only_usual` no other counts.
absl::StatusOr<std::map<int64_t, Url>> NumberedFiles(const Url& folder, std::string_view extension,
                                                     std::string_view usual_prefix, bool only_usual,
                                                     const Storage& storage);

// The same for a folder that need not exist or allow listing.
absl::StatusOr<std::map<int64_t, Url>> NumberedFilesIfAny(const Url& folder, std::string_view extension,
                                                          std::string_view usual_prefix, const Storage& storage);

}  // namespace dalle2
