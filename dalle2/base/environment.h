// Environment variables as a value, so that decisions about them can be tested as tables.
#pragma once

#include <unistd.h>

#include <map>
#include <string>
#include <string_view>

namespace dalle2 {

using Environment = std::map<std::string, std::string, std::less<>>;

inline Environment CurrentEnvironment() {
  Environment variables;
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const std::string_view text = *entry;
    if (const size_t equals = text.find('='); equals != std::string_view::npos) {
      variables.emplace(text.substr(0, equals), text.substr(equals + 1));
    }
  }
  return variables;
}

// "" if it is not set.
inline std::string Lookup(const Environment& environment, std::string_view name) {
  const auto found = environment.find(name);
  return found == environment.end() ? "" : found->second;
}

// Where programs keep what they can make again.
inline std::string CacheHome(const Environment& environment) {
  const std::string given = Lookup(environment, "XDG_CACHE_HOME");
  return given.empty() ? Lookup(environment, "HOME") + "/.cache" : given;
}

}  // namespace dalle2
