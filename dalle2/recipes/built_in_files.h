#pragma once

#include <map>
#include <string>
#include <string_view>

namespace dalle2 {

// The files under configs/, by their paths in the repository.
const std::map<std::string, std::string_view>& BuiltInFiles();

}  // namespace dalle2
