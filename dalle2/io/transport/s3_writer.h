// Writes to S3, the only remote place that can be written to. Each request is retried as `storage` says.
#pragma once

#include "absl/status/status.h"
#include "dalle2/io/transport/storage.h"

namespace dalle2 {

// A large file goes in parts, and a fault costs only its part. An upload that fails is aborted, or S3 would bill for
// it.
absl::Status UploadToS3(const Path& from, const Url& to, const Storage& storage);

absl::Status DeleteFromS3(const Url& file, const Storage& storage);
absl::Status DeleteFolderFromS3(const Url& folder, const Storage& storage);

}  // namespace dalle2
