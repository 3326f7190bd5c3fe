#pragma once

#include <map>
#include <string>

#include "absl/status/statusor.h"
#include "dalle2/io/file.h"

namespace dalle2 {

// All files of a zip archive, by name, with their checksums verified. They must fit in memory.
absl::StatusOr<std::map<std::string, std::string>> ReadZip(const Path& path);

}  // namespace dalle2
