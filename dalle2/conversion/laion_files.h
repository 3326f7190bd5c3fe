// Brings the files that a dalle2-laion inference config names onto this machine.
#pragma once

#include <map>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "dalle2/conversion/laion_config.h"
#include "dalle2/io/transport/hub_settings.h"

namespace dalle2 {

// A copy in the config's cache_dir is used unless a checksum shows that it is another file. Otherwise a file on the hub
// goes into the hub's cache, and any other into a temporary folder that lasts as long as this object. Nothing is
// written into cache_dir, since a config from someone else could then put any file anywhere.
class LaionFiles {
 public:
  explicit LaionFiles(Hub hub) : hub_(std::move(hub)) {}
  LaionFiles(const LaionFiles&) = delete;
  LaionFiles& operator=(const LaionFiles&) = delete;
  ~LaionFiles();

  absl::StatusOr<Path> Fetch(const LaionFile& file);
  // For messages. A file on the hub is OWNER/NAME/PATH.
  std::string NameOf(const LaionFile& file) const;

 private:
  bool CanUseCopy(const LaionFile& file) const;
  // An error says why that cannot be known.
  absl::StatusOr<bool> IsCopyCurrent(const LaionFile& file) const;
  absl::StatusOr<Path> DownloadForNow(const Url& url);

  Hub hub_;
  std::map<Path, Url> taken_;  // The copies that are in use, and what they stand for.
  std::vector<Path> temporary_folders_;
};

}  // namespace dalle2
