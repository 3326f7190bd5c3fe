#include "dalle2/io/formats/json.h"

#include "dalle2/base/status.h"

namespace dalle2 {
namespace {

// Calls `visit` with the place of each character that is not in a string.
void VisitStructure(std::string_view json, const std::function<void(size_t)>& visit) {
  bool quoted = false;
  for (size_t i = 0; i < json.size(); ++i) {
    if (json[i] == '"') {
      quoted = !quoted;
    } else if (!quoted) {
      visit(i);
    } else if (json[i] == '\\') {
      ++i;
    }
  }
}

}  // namespace

bool NestsTooDeeply(std::string_view json) {
  int64_t depth = 0;
  int64_t deepest = 0;
  VisitStructure(json, [&](size_t i) {
    if (json[i] == '[' || json[i] == '{') deepest = std::max(deepest, ++depth);
    if (json[i] == ']' || json[i] == '}') --depth;
  });
  return deepest > kDeepestNesting;
}

absl::StatusOr<nlohmann::json> ParseShallowJson(std::string_view text) {
  if (NestsTooDeeply(text)) return BadInput("it nests more than ", kDeepestNesting, " deep");
  std::string plain;
  size_t copied = 0;
  VisitStructure(text, [&](size_t i) {
    for (const std::string_view word : {"NaN", "Infinity", "-Infinity"}) {
      if (i < copied || !text.substr(i).starts_with(word)) continue;
      absl::StrAppend(&plain, text.substr(copied, i - copied), "null");
      copied = i + word.size();
    }
  });
  try {
    return nlohmann::json::parse(plain.append(text.substr(copied)));
  } catch (const nlohmann::json::exception& error) {
    const std::string_view what = error.what();
    return BadInput("it is not valid JSON: ", what.substr(what.find("] ") + 2, 200));
  }
}

}  // namespace dalle2
