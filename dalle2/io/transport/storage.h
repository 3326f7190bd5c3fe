// Reads files wherever they are. Remote reads are retried with back-off and go on from where they broke, so a reader
// sees a file's bytes or an error, and never a short file. Any thread may call it.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "dalle2/io/transport/catalog.h"
#include "dalle2/io/transport/transport.h"
#include "dalle2/io/transport/url.h"

namespace dalle2 {

struct StorageOptions {
  Request request;
  int retries = 8;  // In a row without progress. The pauses double from a quarter of a second, up to 30 s.
  // Remote files that were read whole are kept here, and those used longest ago go first. Empty: none are.
  Path cache_folder;
  int64_t cache_bytes = 0;
  std::shared_ptr<Catalog> catalog;  // If null, each question goes to the server.
};

class Storage {
 public:
  explicit Storage(StorageOptions options = {}) : options_(std::move(options)) {}

  // The stream may outlive this object.
  absl::StatusOr<std::unique_ptr<Stream>> Open(const Url& url, int64_t offset = 0) const;
  // Fewer bytes only where the file ends.
  absl::StatusOr<std::string> Read(const Url& url, int64_t offset, int64_t most) const;
  absl::Status Download(const Url& from, const Path& to) const;

  // Each gives nothing if there is no such file. A size is 0 if it cannot be known.
  absl::StatusOr<std::optional<FileInfo>> Stat(const Url& url) const;
  absl::StatusOr<std::optional<int64_t>> Size(const Url& url) const;
  // It lists their folders where that saves requests.
  absl::StatusOr<std::vector<std::optional<FileInfo>>> StatAll(const std::vector<Url>& urls) const;
  // For a file that need not exist. Many servers refuse a name that they do not have, and that counts as "no". A server
  // that cannot be reached is an error.
  absl::StatusOr<bool> Has(const Url& url) const;
  // Sorted by name.
  absl::StatusOr<std::vector<FolderEntry>> List(const Url& folder) const;

  // If there is a cache, copies a remote file into it, so that reading parts of the file needs no requests.
  absl::Status AddToCache(const Url& url) const;
  void RemoveFromCache(const Url& url) const;

  // Repeats `attempt` while it gives absl::UnavailableError, as long as the options allow.
  absl::Status Retry(const Url& url, const std::function<absl::Status()>& attempt) const;

  const StorageOptions& options() const { return options_; }

 private:
  // The catalog's answer, or else that of `ask`, which the catalog then keeps.
  absl::StatusOr<Catalog::Answer> Ask(const Url& url, const std::string& question,
                                      const std::function<absl::StatusOr<Catalog::Answer>()>& ask) const;
  // What the catalog knows of a file, without a request.
  FileInfo KnownInfo(const Url& url) const;
  // Null if the cache has no copy.
  std::unique_ptr<Stream> OpenCopy(const Url& url, int64_t offset) const;

  StorageOptions options_;
};

// Reads up to `most` bytes of what is left.
absl::StatusOr<std::string> ReadUpTo(Stream& stream, int64_t most);

}  // namespace dalle2
