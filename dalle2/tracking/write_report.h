// Writes the page of runs that may have ended long ago.
#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "dalle2/io/file.h"

namespace dalle2 {

// `list` is "A,B,...", the folders of runs or recipes. One run gets its report, and anything more a comparison. Returns
// the file: `out`, or by default report.html in the only folder, or comparison.html in the first of several.
absl::StatusOr<Path> WriteReport(const std::string& list, const Path& out = "");

}  // namespace dalle2
