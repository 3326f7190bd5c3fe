#pragma once

#include "absl/status/status.h"
#include "dalle2/io/file.h"

namespace dalle2 {

// Makes a folder within one that must exist. A run uses this and not MakeFolders, which would bring the run's folder
// back if it has just been moved or deleted.
absl::Status MakeSubfolder(const Path& path);

}  // namespace dalle2
