// Writes to S3, the only remote place that can be written to. Each request is retried as `storage` says.
#pragma once

#include "absl/status/status.h"
#include "dalle2/io/transport/storage.h"

namespace dalle2 {

// A large file goes in parts, and a fault costs only its part. An upload that fails is aborted, or S3 would bill for
// it.
absl::Status UploadToS3(const Path& from, const Url& to, const Storage& storage);

// The size of the parts, of which S3 allows 10,000.
int64_t S3PartBytes(int64_t file_bytes);

absl::Status DeleteFromS3(const Url& file, const Storage& storage);
absl::Status DeleteFolderFromS3(const Url& folder, const Storage& storage);

}  // namespace dalle2
