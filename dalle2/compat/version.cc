#include "dalle2/compat/version.h"

#include <algorithm>
#include <vector>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"

namespace dalle2 {
namespace {

// Some files hold a packaging.Version, in whose state the release is the first list of numbers.
std::string FirstNumbers(const Pickled& value, int depth) {
  const auto is_number = [](const Pickled* item) { return item->kind == Pickled::Kind::kInteger; };
  if (!value.items.empty() && std::ranges::all_of(value.items, is_number)) {
    return absl::StrJoin(value.items, ".",
                         [](std::string* out, const Pickled* item) { absl::StrAppend(out, item->integer); });
  }
  std::vector<const Pickled*> parts = value.items;
  if (value.state != nullptr) parts.push_back(value.state);
  for (const auto& entry : value.entries) parts.push_back(entry.second);
  for (size_t i = 0; i < std::min<size_t>(parts.size(), 16) && depth < 4; ++i) {
    if (std::string numbers = FirstNumbers(*parts[i], depth + 1); !numbers.empty()) return numbers;
  }
  return "";
}

}  // namespace

std::optional<Version> Version::Parse(std::string_view text) {
  const std::vector<std::string_view> parts = absl::StrSplit(text, '.');
  Version version;
  const bool parsed = parts.size() == 3 && absl::SimpleAtoi(parts[0], &version.major) &&
                      absl::SimpleAtoi(parts[1], &version.minor) && absl::SimpleAtoi(parts[2], &version.patch);
  if (!parsed || std::min({version.major, version.minor, version.patch}) < 0) return std::nullopt;
  return version;
}

std::string Version::ToString() const { return absl::StrCat(major, ".", minor, ".", patch); }

std::string StampOf(const Pickled& root) {
  const Pickled& stamp = root["version"];
  return stamp.kind == Pickled::Kind::kString ? stamp.text : FirstNumbers(stamp, 0);
}

}  // namespace dalle2
