// Keeps a command's surroundings from harming it: closed or full streams, low limits, and exceptions in other threads.
#pragma once

#include "absl/status/status.h"

namespace dalle2 {

// Call it before any file is opened.
void PrepareProcess();

// An error if anything that was printed to standard output has been lost.
absl::Status FlushStandardOutput();

}  // namespace dalle2
