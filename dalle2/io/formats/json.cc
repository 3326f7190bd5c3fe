#include "dalle2/io/formats/json.h"

#include <cmath>
#include <utility>

#include "absl/strings/numbers.h"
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

// The high byte of the UTF-16 unit in a \uXXXX escape at `at`, without its last two bits. 0 if there is no escape.
int SurrogateKind(std::string_view json, size_t at) {
  int unit = 0;
  if (at + 6 > json.size() || json.substr(at, 2) != "\\u" || !absl::SimpleHexAtoi(json.substr(at + 2, 4), &unit))
    return 0;
  return (unit >> 8) & 0xFC;
}

void ReplaceLoneSurrogates(std::string& json) {
  constexpr int kHigh = 0xD8;
  constexpr int kLow = 0xDC;
  for (size_t at = json.find('\\'); at != std::string::npos; at = json.find('\\', at + 2)) {
    const int kind = SurrogateKind(json, at);
    if (kind == kHigh && SurrogateKind(json, at + 6) == kLow) {
      at += 6;
    } else if (kind == kHigh || kind == kLow) {
      json.replace(at + 2, 4, "fffd");
    }
  }
}

[[noreturn]] void ThrowUnusableNumber(const nlohmann::json& value) {
  constexpr int kNumberOverflow = 406;  // nlohmann's own id.
  throw nlohmann::json::out_of_range::create(kNumberOverflow, value.dump() + " is a fraction or too large", nullptr);
}

}  // namespace

int64_t GetInt64(const nlohmann::json& value) {
  if (value.is_number_unsigned() && !std::in_range<int64_t>(value.get<uint64_t>())) ThrowUnusableNumber(value);
  if (value.is_number_float()) {
    const double real = value.get<double>();
    if (std::trunc(real) != real || std::abs(real) >= 0x1p63) ThrowUnusableNumber(value);
  }
  return value.get<int64_t>();
}

int GetInt(const nlohmann::json& value) {
  const int64_t number = GetInt64(value);
  if (!std::in_range<int>(number)) ThrowUnusableNumber(value);
  return static_cast<int>(number);
}

std::vector<int64_t> GetInt64List(const nlohmann::json& list) {
  std::vector<int64_t> numbers;
  for (const nlohmann::json& value : list.get_ref<const nlohmann::json::array_t&>()) numbers.push_back(GetInt64(value));
  return numbers;
}

bool NestsTooDeeply(std::string_view json) {
  int64_t depth = 0;
  int64_t deepest = 0;
  VisitStructure(json, [&](size_t i) {
    if (json[i] == '[' || json[i] == '{') deepest = std::max(deepest, ++depth);
    if (json[i] == ']' || json[i] == '}') --depth;
  });
  return deepest > kDeepestNesting;
}

bool HasLoneSurrogates(std::string_view text) {
  std::string replaced(text);
  ReplaceLoneSurrogates(replaced);
  return replaced != text;
}

std::string AsStrictJson(std::string_view text, bool quote_non_finite) {
  std::string strict;
  size_t copied = 0;
  VisitStructure(text, [&](size_t i) {
    for (const std::string_view word : {"NaN", "Infinity", "-Infinity"}) {
      if (i < copied || !text.substr(i).starts_with(word)) continue;
      absl::StrAppend(&strict, text.substr(copied, i - copied),
                      quote_non_finite ? absl::StrCat("\"", word, "\"") : "null");
      copied = i + word.size();
    }
  });
  strict.append(text.substr(copied));
  ReplaceLoneSurrogates(strict);
  return strict;
}

absl::StatusOr<nlohmann::json> ParseShallowJson(std::string_view text) {
  if (NestsTooDeeply(text)) return BadInput("it nests more than ", kDeepestNesting, " deep");
  try {
    return nlohmann::json::parse(AsStrictJson(text, /*quote_non_finite=*/false));
  } catch (const nlohmann::json::exception& error) {
    const std::string_view what = error.what();
    return BadInput("it is not valid JSON: ", what.substr(what.find("] ") + 2, 200));
  }
}

}  // namespace dalle2
