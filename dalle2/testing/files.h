// Scratch files for tests.
#pragma once

#include <string>
#include <string_view>

#include "dalle2/io/file.h"

namespace dalle2 {

// A new empty folder, at each call.
Path NewFolder();

// These stop the test program if they fail. Put makes the folders that it needs.
void Put(const Path& path, std::string_view contents);
std::string Contents(const Path& path);

}  // namespace dalle2
