// Local copies of remote files, which the ranks of a node share. The cache is a convenience: if it cannot be written,
// reading goes on without it.
#pragma once

#include <memory>

#include "absl/status/statusor.h"
#include "dalle2/io/transport/transport.h"

namespace dalle2 {

struct FileCache {
  Path folder;
  int64_t most_bytes;
};

// The copy of this version of `url`, from `offset` on. Null if there is none.
std::unique_ptr<Stream> OpenCachedCopy(const Url& url, const FileInfo& info, const Path& folder, int64_t offset);

// `remote`, whose bytes become that copy if they are read to the end.
absl::StatusOr<std::unique_ptr<Stream>> CopyIntoCache(std::unique_ptr<Stream> remote, const Url& url,
                                                      const FileInfo& info, const FileCache& cache);

// Whether CopyIntoCache has got to make a copy with this stream.
bool IsCopying(const Stream& stream);

void RemoveCachedCopy(const Url& url, const FileInfo& info, const Path& folder);

}  // namespace dalle2
