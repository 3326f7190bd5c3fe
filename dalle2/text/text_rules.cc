#include "dalle2/text/text_rules.h"

#include <unicode/locid.h>
#include <unicode/normalizer2.h>
#include <unicode/regex.h>
#include <unicode/uchar.h>

#include "absl/strings/str_join.h"
#include "dalle2/base/status.h"
#include "dalle2/text/encoding.h"

namespace dalle2 {
namespace {

using Json = nlohmann::json;
using Pieces = std::vector<std::string>;
using Text = icu::UnicodeString;

constexpr std::string_view kPunctuation = R"([\p{P}!-/:-@\[-`\{-~])";
constexpr std::string_view kSpace = R"(\p{White_Space})";

std::string Utf8(const Text& text) {
  std::string bytes;
  return text.toUTF8String(bytes);
}

TextRule InOrder(std::vector<TextRule> rules) {
  return [rules = std::move(rules)](const std::string& text) {
    Pieces pieces = {text};
    for (const TextRule& rule : rules) {
      for (const std::string& piece : std::exchange(pieces, {}))
        std::ranges::move(rule(piece), std::back_inserter(pieces));
    }
    return pieces;
  };
}

Pieces Keep(const std::string& text) { return {text}; }
Pieces Drop(const std::string& /*text*/) { return {}; }

// Applies one rule to the matches, and one to the text between them.
absl::StatusOr<TextRule> Split(std::string_view regex, TextRule matches, TextRule between, uint32_t flags = 0) {
  UErrorCode error = U_ZERO_ERROR;
  const std::shared_ptr<const icu::RegexPattern> pattern(
      icu::RegexPattern::compile(Text::fromUTF8(regex), flags, error));
  if (U_FAILURE(error) != 0) return BadInput("its pattern ", regex, " cannot be read.");
  return [pattern, matches = std::move(matches), between = std::move(between)](const std::string& bytes) {
    UErrorCode status = U_ZERO_ERROR;
    const Text text = Text::fromUTF8(bytes);
    const std::unique_ptr<icu::RegexMatcher> matcher(pattern->matcher(text, status));
    Pieces pieces;
    int32_t done = 0;
    const auto add = [&](int32_t end, const TextRule& part) {
      if (end > done) std::ranges::move(part(Utf8(text.tempSubStringBetween(done, end))), std::back_inserter(pieces));
      done = end;
    };
    while (matcher->find(status) != 0) {
      add(matcher->start(status), between);
      add(matcher->end(status), matches);
    }
    add(text.length(), between);
    return pieces;
  };
}

// The same, put together again.
absl::StatusOr<TextRule> Rewrite(std::string_view regex, TextRule matches, uint32_t flags = 0) {
  ASSIGN_OR_RETURN(TextRule split, Split(regex, std::move(matches), Keep, flags));
  return [split = std::move(split)](const std::string& text) { return Pieces{absl::StrJoin(split(text), "")}; };
}

TextRule Become(const std::string& other) {
  return [other](const std::string&) { return Pieces{other}; };
}

std::pair<std::string, uint32_t> PatternOf(const Json& json) {
  const Json& pattern = json.at("pattern");
  return pattern.contains("String") ? std::pair<std::string, uint32_t>(pattern["String"], UREGEX_LITERAL)
                                    : std::pair<std::string, uint32_t>(pattern.at("Regex"), 0);
}

TextRule NormalForm(const std::string& name) {
  UErrorCode error = U_ZERO_ERROR;
  const auto* form = icu::Normalizer2::getInstance(nullptr, name.size() == 4 ? "nfkc" : "nfc",
                                                   name.back() == 'C' ? UNORM2_COMPOSE : UNORM2_DECOMPOSE, error);
  return [form](const std::string& text) {
    UErrorCode status = U_ZERO_ERROR;
    return Pieces{Utf8(form->normalize(Text::fromUTF8(text), status))};
  };
}

// A letter at a time, so a sigma does not depend on its place in the word.
Pieces Lowercase(const std::string& text) {
  Text lower;
  for (const char32_t c : ToCodePoints(text)) lower += Text(static_cast<UChar32>(c)).toLower(icu::Locale::getRoot());
  return {Utf8(lower)};
}

TextRule BertNormalizer(const Json& json) {
  std::vector<TextRule> rules;
  if (json.at("clean_text")) rules = {*Rewrite(R"([[\p{C}\uFFFD]-[\t\n\r]])", Drop), *Rewrite(kSpace, Become(" "))};
  if (json.at("handle_chinese_chars")) {
    rules.push_back(*Rewrite(
        R"([\u4E00-\u9FFF\u3400-\u4DBF\uF900-\uFAFF\U00020000-\U0002A6DF\U0002A700-\U0002CEAF\U0002F800-\U0002FA1F])",
        [](const std::string& c) { return Pieces{" ", c, " "}; }));
  }
  if (json.at(json.at("strip_accents").is_null() ? "lowercase" : "strip_accents"))
    rules.insert(rules.end(), {NormalForm("NFD"), *Rewrite(R"(\p{Mn})", Drop)});
  if (json.at("lowercase")) rules.emplace_back(Lowercase);
  return InOrder(rules);
}

// GPT-2's: a byte that is not printable is spelt as a character from U+0100 on.
Pieces SpellBytes(const std::string& text) {
  std::u32string spelt;
  for (const char c : text) {
    const char32_t byte = static_cast<uint8_t>(c);
    char32_t offset = 0;
    if (byte <= 32) offset = 256;
    if (byte >= 127 && byte <= 160) offset = 162;
    spelt += byte == 173 ? 323 : byte + offset;
  }
  return {ToUtf8(spelt)};
}

TextRule ByteLevel(const Json& json) {
  std::vector<TextRule> rules;
  if (json.at("add_prefix_space"))
    rules.emplace_back([](const std::string& text) { return Pieces{text.starts_with(' ') ? text : " " + text}; });
  if (json.value("use_regex", true))
    rules.push_back(
        *Split(R"('s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+)", Keep, Keep));
  rules.emplace_back(SpellBytes);
  return InOrder(rules);
}

absl::StatusOr<TextRule> Sequence(const Json& list, absl::StatusOr<TextRule> (*read)(const Json&)) {
  std::vector<TextRule> rules;
  for (const Json& json : list) {
    ASSIGN_OR_RETURN(rules.emplace_back(), read(json));
  }
  return InOrder(rules);
}

absl::Status Unknown(std::string_view what, std::string_view name) {
  return BadInput("it has the ", what, " ", name, ", which is not supported. docs/dalle1.md lists those that are.");
}

}  // namespace

absl::StatusOr<TextRule> ReadNormalizer(const Json& json) {
  if (json.is_null()) return Keep;
  const std::string type = json.at("type");
  if (type == "Sequence") return Sequence(json.at("normalizers"), ReadNormalizer);
  if (type == "NFC" || type == "NFD" || type == "NFKC" || type == "NFKD") return NormalForm(type);
  if (type == "Lowercase") return Lowercase;
  if (type == "StripAccents") return Rewrite(R"(\p{M})", Drop);
  if (type == "BertNormalizer") return BertNormalizer(json);
  if (type == "Replace") return Rewrite(PatternOf(json).first, Become(json.at("content")), PatternOf(json).second);
  if (type != "Strip") return Unknown("normalizer", type);
  return Rewrite(
      absl::StrCat(json.at("strip_left") ? R"(\A\s+)" : "(?!)", "|", json.at("strip_right") ? R"(\s+\z)" : "(?!)"),
      Drop);
}

absl::StatusOr<TextRule> ReadPreTokenizer(const Json& json) {
  if (json.is_null()) return Keep;
  const std::string type = json.at("type");
  if (type == "Sequence") return Sequence(json.at("pretokenizers"), ReadPreTokenizer);
  if (type == "ByteLevel") return ByteLevel(json);
  if (type == "Whitespace") return Split(R"(\w+|[^\w\s]+)", Keep, Drop);
  if (type == "WhitespaceSplit") return Split(kSpace, Drop, Keep);
  if (type == "BertPreTokenizer") return InOrder({*Split(kSpace, Drop, Keep), *Split(kPunctuation, Keep, Keep)});
  if (type == "Digits") return Split(json.at("individual_digits") ? R"(\p{N})" : R"(\p{N}+)", Keep, Keep);
  if (type != "Split" && type != "Punctuation") return Unknown("pre_tokenizer", type);
  const std::string behavior = json.value("behavior", "Isolated");
  if (behavior != "Isolated" && behavior != "Removed") return Unknown("behavior", behavior);
  const TextRule found = behavior == "Removed" ? Drop : Keep;
  if (type == "Punctuation") return Split(kPunctuation, found, Keep);
  const bool invert = json.value("invert", false);
  return Split(PatternOf(json).first, invert ? Keep : found, invert ? found : Keep, PatternOf(json).second);
}

}  // namespace dalle2
