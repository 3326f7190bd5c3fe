#include "dalle2/conversion/laion_files.h"

#include <unistd.h>

#include <cstdlib>

#include "dalle2/base/environment.h"
#include "dalle2/base/logging.h"
#include "dalle2/base/status.h"
#include "dalle2/io/transport/hub.h"
#include "dalle2/io/transport/storage.h"

namespace dalle2 {
namespace {

constexpr int64_t kLongestChecksum = 1 << 20;

Storage Web() { return Storage({.retries = 4}); }

// Where dalle2-laion keeps the text that checksum_file_path had at the time of the download.
Path SavedChecksum(const LaionFile& file) { return file.copy.string() + ".checksum"; }

absl::Status Download(const Url& url, const Path& to) {
  LOG(INFO) << "Downloading " << url.Shown() << " into " << to.parent_path().string() << ".";
  const Path partial = absl::StrCat(to.string(), ".", getpid(), ".incomplete");
  const absl::Status status = Web().Download(url, partial);
  if (status.ok()) return RenameDurably(partial, to);
  unlink(partial.c_str());
  return absl::IsUnavailable(status) ? BadInput(status.message()) : status;
}

}  // namespace

LaionFiles::~LaionFiles() {
  for (const Path& folder : temporary_folders_) RemoveTree(folder).IgnoreError();
}

absl::StatusOr<Path> LaionFiles::Fetch(const LaionFile& file) {
  if (file.url.is_local()) {
    RETURN_IF_ERROR(File::OpenToRead(file.url.text()).status());
    return Path(file.url.text());
  }
  const std::optional<HubFileName> on_hub = HubFileName::Of(file.url.text(), hub_);
  LOG_IF(WARNING, on_hub && !file.copy.empty() && !file.checksum.empty() &&
                      HubFileName::Of(file.checksum.text(), hub_) != on_hub)
      << file.key << ".checksum_file_path has no effect: the hub's own checksum of the file is used.";
  const bool has_copy = !file.copy.empty() && Exists(file.copy);
  if (has_copy && CanUseCopy(file)) {
    taken_.emplace(file.copy.lexically_normal(), file.url);
    return file.copy;
  }
  if (on_hub) return FetchFile(hub_, *on_hub);
  return DownloadForNow(file.url);
}

std::string LaionFiles::NameOf(const LaionFile& file) const {
  const std::optional<HubFileName> on_hub = HubFileName::Of(file.url.text(), hub_);
  return on_hub ? on_hub->Shown() : file.url.Shown();
}

bool LaionFiles::CanUseCopy(const LaionFile& file) const {
  // Most of these files are called latest.pth, so two may have one place in cache_dir.
  if (const auto taken = taken_.find(file.copy.lexically_normal());
      taken != taken_.end() && taken->second.text() != file.url.text()) {
    LOG(WARNING) << file.copy.string() << " already stands for " << taken->second.Shown() << ", so " << file.url.Shown()
                 << " is fetched. Give one of them a filename_override.";
    return false;
  }
  const absl::StatusOr<bool> is_current = IsCopyCurrent(file);
  if (!is_current.ok()) {
    LOG(WARNING) << "using " << file.copy.string() << " for " << file.url.Shown()
                 << " with no check that it is that file: " << is_current.status().message();
    return true;
  }
  LOG_IF(INFO, *is_current) << "Using " << file.copy.string() << " for " << file.url.Shown() << ".";
  LOG_IF(WARNING, !*is_current) << file.copy.string() << " does not have the checksum of " << file.url.Shown()
                                << ", so that is fetched. To import the copy, set load_type to local.";
  return *is_current;
}

absl::StatusOr<bool> LaionFiles::IsCopyCurrent(const LaionFile& file) const {
  if (const std::optional<HubFileName> on_hub = HubFileName::Of(file.url.text(), hub_))
    return IsCopyOf(hub_, *on_hub, file.copy);
  if (file.checksum.empty()) return absl::UnknownError("it has no checksum_file_path.");
  ASSIGN_OR_RETURN(const std::string saved, ReadFile(SavedChecksum(file)));
  ASSIGN_OR_RETURN(const std::string now, Web().Read(file.checksum, 0, kLongestChecksum));
  return saved == now;
}

absl::StatusOr<Path> LaionFiles::DownloadForNow(const Url& url) {
  const std::string parent = Lookup(CurrentEnvironment(), "TMPDIR");
  std::string folder = Path(parent.empty() ? "/tmp" : parent) / "dalle2-XXXXXX";
  if (mkdtemp(folder.data()) == nullptr) return FileError("create", folder, errno);
  temporary_folders_.emplace_back(folder);
  Path file = Path(folder) / "download";
  RETURN_IF_ERROR(Download(url, file));
  return file;
}

}  // namespace dalle2
