// Runs a command to its end without the time that LibTorch takes to load.
#pragma once

#include "dalle2/testing/process.h"

namespace dalle2 {

// The same as Process(arguments, variables).Wait(), but the command is forked from a copy of itself that has loaded its
// libraries and run none of our code: see fork_server.cc. So its runs have the same addresses. A test that results do
// not depend on addresses needs a Process on one side.
Finished RunForked(const Arguments& arguments, Environment variables = {});

}  // namespace dalle2
