// A tree of images. Each epoch deals them out to the shards anew, and an image's files are read by the thread that
// decodes it.
#pragma once

#include <memory>

#include "absl/status/statusor.h"
#include "dalle2/data/folder/folder_index.h"
#include "dalle2/data/layout.h"

namespace dalle2 {

absl::StatusOr<std::unique_ptr<Layout>> OpenFolderLayout(const DataConfig::Source& source, FolderIndex index,
                                                         const SampleSpec& wanted, const DataContext& context);

}  // namespace dalle2
