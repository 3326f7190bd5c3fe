// A version of one of the Python trainers. Their mathematics has changed under the same parameter names, so an importer
// must know which version saved a file.
#pragma once

#include <compare>
#include <optional>
#include <string>
#include <string_view>

#include "dalle2/io/formats/pickle.h"

namespace dalle2 {

struct Version {
  // From text such as "1.15.6".
  static std::optional<Version> Parse(std::string_view text);
  std::string ToString() const;
  std::strong_ordering operator<=>(const Version&) const = default;

  int major = 0;
  int minor = 0;
  int patch = 0;
};

// What a trainer wrote under "version" at the root of its file, as text. It is empty if there is nothing.
std::string StampOf(const Pickled& root);

}  // namespace dalle2
