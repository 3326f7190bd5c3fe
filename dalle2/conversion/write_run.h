// Writes what `convert import` has read, as runs with one checkpoint each. Only a few tensors are in memory at a time.
#pragma once

#include <string>

#include "absl/status/status.h"
#include "dalle2/families/python_format.h"

namespace dalle2 {

// `out` gets the recipe, if there is one. Nothing is written if any stage's folder already holds a run.
absl::Status WriteRuns(const ImportedRuns& runs, const Path& out, const std::string& build);

}  // namespace dalle2
