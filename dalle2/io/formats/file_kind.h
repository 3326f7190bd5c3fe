// For error messages: what a file really is, when it is not what was expected.
#pragma once

#include <string_view>

namespace dalle2 {

// From a file's first bytes, such as "a web page". It is "" if they are not known. No reader depends on this.
std::string_view KindOfFile(std::string_view start);

bool IsWebPage(std::string_view start);

}  // namespace dalle2
