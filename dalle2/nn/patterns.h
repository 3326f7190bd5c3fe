// Lists of patterns that select parameters by name, as in train.freeze. A pattern is a shell's, in which * stands for
// any text, dots included. One that begins with ! deselects, and as in .gitignore the last pattern that matches
// decides.
#pragma once

#include <string>
#include <vector>

#include "absl/status/status.h"

namespace dalle2 {

bool Selects(const std::vector<std::string>& patterns, const std::string& name);

// It is an error if a pattern matches none of `names`, or if the list selects none. The message suggests a pattern.
absl::Status CheckPatterns(const std::vector<std::string>& patterns, const std::vector<std::string>& names);

}  // namespace dalle2
