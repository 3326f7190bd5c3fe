#include "dalle2/config/string_list.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "dalle2/base/logging.h"
#include "google/protobuf/io/tokenizer.h"

namespace dalle2 {
namespace {

// The length of the quoted item that `rest` begins with, or 0 if its first item is not one quoted string.
size_t QuotedLength(std::string_view rest) {
  if (!rest.starts_with('"') && !rest.starts_with('\'')) return 0;
  size_t end = 1;
  while (end < rest.size() && rest[end] != rest[0]) end += rest[end] == '\\' ? 2 : 1;
  if (end >= rest.size()) return 0;
  const std::string_view after = absl::StripLeadingAsciiWhitespace(rest.substr(end + 1));
  return after.empty() || after.starts_with(',') ? end + 1 : 0;
}

}  // namespace

std::vector<std::string> SplitStringList(std::string_view list) {
  const bool bracketed = list.starts_with('[') && list.ends_with(']');
  std::string_view rest = bracketed ? list.substr(1, list.size() - 2) : list;
  std::vector<std::string> items;
  bool has_stray_quote = false;
  while (!rest.empty()) {
    rest = absl::StripLeadingAsciiWhitespace(rest);
    const size_t quoted = bracketed ? QuotedLength(rest) : 0;
    const size_t comma = rest.find(',', quoted);
    const std::string_view item = absl::StripTrailingAsciiWhitespace(rest.substr(0, comma));
    if (quoted > 0) {
      google::protobuf::io::Tokenizer::ParseString(std::string(item), &items.emplace_back());
    } else if (!item.empty()) {
      items.emplace_back(item);
      has_stray_quote = has_stray_quote || std::ranges::count(item, '"') % 2 == 1;
    }
    rest = comma == std::string_view::npos ? "" : rest.substr(comma + 1);
  }
  LOG_IF(WARNING, has_stray_quote) << "the list " << list << " has an item with an unmatched quote. Write items that "
                                   << R"(hold commas as ["a, b", "c"].)";
  return items;
}

}  // namespace dalle2
