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

// The copy of `url` if there is one for this `size`. Otherwise `remote`, whose bytes become that copy if they are read
// to the end.
absl::StatusOr<std::unique_ptr<Stream>> ThroughCache(std::unique_ptr<Stream> remote, const Url& url, int64_t size,
                                                     const FileCache& cache);

}  // namespace dalle2
