#include "dalle2/nn/patterns.h"

#include <fnmatch.h>

#include <algorithm>
#include <set>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "dalle2/base/status.h"
#include "dalle2/base/strings.h"

namespace dalle2 {
namespace {

bool Deselects(const std::string& pattern) { return pattern.starts_with('!'); }

std::string WithoutSign(const std::string& pattern) { return pattern.substr(Deselects(pattern) ? 1 : 0); }

bool Matches(const std::string& pattern, const std::string& name) {
  return fnmatch(pattern.c_str(), name.c_str(), 0) == 0;
}

bool MatchesAny(const std::string& pattern, const std::vector<std::string>& names) {
  return std::ranges::any_of(names, [&](const std::string& name) { return Matches(pattern, name); });
}

// A pattern for each run of a name's parts, with slashes for dots: "a/*", "*/b/*", "*b*", "*/b/c" and so on.
std::vector<std::string> PatternsThatMatch(const std::vector<std::string>& names) {
  std::set<std::string> patterns;
  for (const std::string& name : names) {
    const std::vector<std::string> parts = absl::StrSplit(name, '.');
    for (auto first = parts.begin(); first != parts.end(); ++first) {
      for (const std::string_view word : absl::StrSplit(*first, '_')) patterns.insert(absl::StrCat("*", word, "*"));
      for (auto last = first; last != parts.end(); ++last) {
        patterns.insert(absl::StrCat(first == parts.begin() ? "" : "*/", absl::StrJoin(first, last + 1, "/"),
                                     last + 1 == parts.end() ? "" : "/*"));
      }
    }
  }
  return {patterns.begin(), patterns.end()};
}

std::string Suggestion(const std::string& pattern, const std::vector<std::string>& names) {
  if (pattern.empty()) return "";
  for (const std::string& wider : {pattern + ".*", pattern + "*", "*" + pattern, "*" + pattern + "*"}) {
    if (MatchesAny(wider, names)) return absl::StrCat(" Did you mean ", wider, "?");
  }
  // DidYouMean goes by what follows a key's last dot, which in most patterns is only the star.
  const std::string hint = DidYouMean(absl::StrReplaceAll(pattern, {{".", "/"}}), PatternsThatMatch(names));
  return absl::StrReplaceAll(hint, {{"/", "."}});
}

// "a,b" gives ["a", "b"].
std::string AsList(const std::string& patterns) {
  std::vector<std::string> quoted;
  for (const std::string_view pattern : absl::StrSplit(patterns, ',', absl::SkipWhitespace()))
    quoted.push_back(absl::StrCat("\"", absl::StripAsciiWhitespace(pattern), "\""));
  return absl::StrCat("[", absl::StrJoin(quoted, ", "), "]");
}

std::string FirstParts(const std::vector<std::string>& names) {
  std::set<std::string> parts;
  for (const std::string& name : names) parts.insert(name.substr(0, name.find('.')));
  return absl::StrJoin(parts, ", ");
}

}  // namespace

bool Selects(const std::vector<std::string>& patterns, const std::string& name) {
  bool selected = false;
  for (const std::string& pattern : patterns) {
    if (Matches(WithoutSign(pattern), name)) selected = !Deselects(pattern);
  }
  return selected;
}

absl::Status CheckPatterns(const std::vector<std::string>& patterns, const std::vector<std::string>& names) {
  for (const std::string& pattern : patterns) {
    if (MatchesAny(WithoutSign(pattern), names)) continue;
    if (absl::StrContains(pattern, ',')) {
      return BadInput("'", pattern,
                      "' is one pattern, and matches no parameter. Write several as a list: ", AsList(pattern), ".");
    }
    return BadInput("'", pattern, "' matches no parameter.", Suggestion(WithoutSign(pattern), names),
                    " The names begin with ", FirstParts(names), ".");
  }
  if (std::ranges::none_of(names, [&](const std::string& name) { return Selects(patterns, name); }))
    return BadInput("no parameter is selected. Give patterns such as 'NAME.*', or '*,!NAME.*' for all but those.");
  return absl::OkStatus();
}

}  // namespace dalle2
