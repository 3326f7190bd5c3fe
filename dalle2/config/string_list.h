// A list of strings, as it is typed on the command line.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace dalle2 {

// Splits `a,b` or `[a, b]` at its commas, and drops the spaces around each item. In brackets an item may be in single
// or double quotes, with backslash escapes: ["a cat, sitting", 'a dog']. Any other quote is part of its item, since a
// site's lists hold shell code.
std::vector<std::string> SplitStringList(std::string_view list);

}  // namespace dalle2
