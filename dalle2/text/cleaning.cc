#include "dalle2/text/cleaning.h"

#include <unicode/locid.h>
#include <unicode/normalizer2.h>
#include <unicode/uchar.h>

#include <algorithm>
#include <map>

#include "absl/strings/ascii.h"
#include "absl/strings/str_split.h"
#include "dalle2/assets/assets.h"
#include "dalle2/text/encoding.h"

namespace dalle2 {
namespace {

using Text = std::u32string;
using View = std::u32string_view;
constexpr size_t kNone = View::npos;

// Bytes 0x80 to 0x9F of Windows-1252. Five are not assigned, and stay control characters.
constexpr View kWindows = U"€\x81‚ƒ„…†‡ˆ‰Š‹Œ\x8DŽ\x8F\x90‘’“”•–—˜™š›œ\x9DžŸ";

bool In(char32_t c, char32_t first, char32_t last) { return c >= first && c <= last; }
bool IsAlphanumeric(char32_t c) { return c < 128 && absl::ascii_isalnum(c); }

icu::UnicodeString ToIcu(View text) {
  return icu::UnicodeString::fromUTF32(reinterpret_cast<const UChar32*>(text.data()),
                                       static_cast<int32_t>(text.size()));
}

Text FromIcu(const icu::UnicodeString& text) {
  std::string utf8;
  return ToCodePoints(text.toUTF8String(utf8));
}

Text Normalized(View text, bool compatible) {
  UErrorCode error = U_ZERO_ERROR;
  const icu::Normalizer2* form =
      compatible ? icu::Normalizer2::getNFKCInstance(error) : icu::Normalizer2::getNFCInstance(error);
  return FromIcu(form->normalize(ToIcu(text), error));
}

const Text* Entity(View name) {
  static const auto& entities = *[] {
    auto* table = new std::map<Text, Text, std::less<>>();
    const std::vector<std::string_view> parts = absl::StrSplit(HtmlEntities(), absl::ByChar('\0'));
    for (size_t i = 0; i + 1 < parts.size(); i += 2) table->emplace(ToCodePoints(parts[i]), ToCodePoints(parts[i + 1]));
    return table;
  }();
  const auto found = entities.find(name);
  return found == entities.end() ? nullptr : &found->second;
}

// What the start of `rest`, which follows an ampersand, stands for in HTML5, and how long it is. 0 if it is no escape.
std::pair<Text, size_t> ReadEscape(View rest) {
  if (!rest.starts_with('#')) {
    for (size_t length = std::min<size_t>(rest.size(), 33); length > 1; --length) {
      if (const Text* text = Entity(rest.substr(0, length))) return {*text, length};
    }
    return {};
  }
  const bool hex = rest.starts_with(U"#x") || rest.starts_with(U"#X");
  const int8_t base = hex ? 16 : 10;
  const size_t first = hex ? 2 : 1;
  size_t end = first;
  char32_t c = 0;
  for (; end < rest.size() && rest[end] < 128 && u_digit(static_cast<UChar32>(rest[end]), base) >= 0; ++end) {
    c = std::min<char32_t>(c * base + u_digit(static_cast<UChar32>(rest[end]), base), 0x110000);
  }
  if (end == first) return {};
  if (rest.substr(end).starts_with(';')) ++end;
  if (c == 0 || c > 0x10FFFF || In(c, 0xD800, 0xDFFF)) return {U"\uFFFD", end};
  if (In(c, 0x80, 0x9F)) c = kWindows[c - 0x80];
  const bool forbidden =
      In(c, 1, 8) || c == 11 || In(c, 14, 31) || c == 127 || In(c, 0xFDD0, 0xFDEF) || (c & 0xFFFE) == 0xFFFE;
  return {forbidden ? Text() : Text(1, c), end};
}

// Only an escape that ends in a semicolon. One in capitals stands for a capital, as after a careless upper().
std::pair<Text, size_t> ReadStrictEscape(View rest) {
  const size_t end =
      std::find_if_not(rest.begin() + (rest.starts_with('#') ? 1 : 0), rest.end(), IsAlphanumeric) - rest.begin();
  if (!rest.substr(end).starts_with(';') || end > 25) return {};
  Text name(rest.substr(0, end + 1));
  if (auto escape = ReadEscape(name); escape.second > 0)
    return escape.second == name.size() ? escape : std::pair<Text, size_t>();
  if (std::ranges::any_of(name, [](char32_t c) { return In(c, 'a', 'z'); })) return {};
  for (char32_t& c : name) c = absl::ascii_tolower(c);
  const Text* text = Entity(name);
  return text == nullptr ? std::pair<Text, size_t>()
                         : std::pair(FromIcu(ToIcu(*text).toUpper(icu::Locale::getRoot())), name.size());
}

Text Unescaped(View text, std::pair<Text, size_t> (*read)(View)) {
  Text out;
  for (size_t i = 0; i < text.size(); ++i) {
    const auto [meaning, length] = text[i] == '&' ? read(text.substr(i + 1)) : std::pair<Text, size_t>();
    out += length == 0 ? Text(1, text[i]) : meaning;
    i += length;
  }
  return out;
}

// The character whose UTF-8 bytes, read as Windows-1252 or Latin-1, start `text`, and their number. 0 if there is none.
std::pair<char32_t, size_t> Misread(View text) {
  const size_t length = In(text[0], 0xC2, 0xDF) ? 2 : In(text[0], 0xE0, 0xEF) ? 3 : In(text[0], 0xF0, 0xF4) ? 4 : 0;
  std::string bytes;
  for (const char32_t c : text.substr(0, length)) {
    if (c > 0xFF && kWindows.find(c) == kNone) return {};
    bytes.push_back(static_cast<char>(c > 0xFF ? 0x80 + kWindows.find(c) : c));
  }
  const Text decoded = ToCodePoints(bytes);
  if (decoded.size() != 1 || ToUtf8(decoded) != bytes) return {};
  return {decoded[0], length};
}

// Sound text can look the same, as does the end of “Fuß“ or «CAFÉ». So there must be a sign that it is not sound.
bool ShowsMisreading(View text, size_t length) {
  const bool another_follows = length < text.size() && Misread(text.substr(length)).second > 0;
  const auto can_end_a_word = [](char32_t c) { return View(U"\u00A0\u00AD’”“»«›‹…™®©–—·•´").find(c) != kNone; };
  return another_follows || View(U"ÂÃâð").find(text[0]) != kNone ||
         !std::ranges::all_of(text.substr(1, length - 1), can_end_a_word);
}

// To ftfy, one of these Cyrillic or Greek letters and a space are damage too, of a kind that it cannot repair together
// with what follows. The ids must be the original's, so that is left alone here as well.
bool BlocksRepair(View before) {
  const char32_t c = before.size() >= 2 && before.back() == ' ' ? before[before.size() - 2] : 0;
  return In(c, U'В', U'Я') || In(c, U'Β', U'ί');
}

Text WithEncodingRepaired(const Text& text) {
  Text out;
  bool certain = false;
  bool blocked = false;
  for (View rest = text; !rest.empty();) {
    const auto [c, length] = Misread(rest);
    blocked = length > 0 && (blocked || BlocksRepair(View(text).substr(0, text.size() - rest.size())));
    certain = certain || (length > 0 && !blocked && ShowsMisreading(rest, length));
    const View part = rest.substr(0, std::max<size_t>(length, 1));
    out += length > 0 && !blocked ? View(&c, 1) : part;
    rest.remove_prefix(part.size());
  }
  return certain ? WithEncodingRepaired(out) : text;
}

// A ligature comes apart by one step only, so that a long s stays one.
Text Parts(char32_t c) {
  UErrorCode error = U_ZERO_ERROR;
  icu::UnicodeString parts;
  icu::Normalizer2::getNFKCInstance(error)->getRawDecomposition(static_cast<UChar32>(c), parts);
  return FromIcu(parts);
}

Text WithPlainCharacters(View text) {
  Text out;
  for (size_t i = 0; i < text.size(); ++i) {
    const char32_t c = In(text[i], 0x80, 0x9F) ? kWindows[text[i] - 0x80] : text[i];
    const size_t letter = text.substr(i).starts_with(U"\x1B[") ? text.find_first_not_of(U"0123456789;", i + 2) : kNone;
    if (letter != kNone && IsAlphanumeric(text[letter])) {
      i = letter;  // A terminal's colour code.
    } else if (In(c, 0x132, 0x133) || c == 0x149 || In(c, 0x1C4, 0x1CC) || In(c, 0x1F1, 0x1F3) ||
               In(c, 0xFB00, 0xFB06)) {
      out += Parts(c);
    } else if (In(c, 0xFF01, 0xFFEF)) {
      out += Normalized(View(&c, 1), true);
    } else if (c == 0x2BC || In(c, 0x2018, 0x201F)) {
      out += c >= 0x201C ? '"' : '\'';
    } else if (c > 8 && c != 11 && !In(c, 14, 31) && c != 127 && !In(c, 0x206A, 0x206F) && c != 0xFEFF &&
               !In(c, 0xFFF9, 0xFFFC)) {
      out += c;
    }
  }
  return out;
}

// One repair can uncover the need for another. Text with a tag in it keeps its escapes for the later, laxer pass.
Text Repaired(View text) {
  Text out;
  bool has_tags = false;
  while (!text.empty()) {
    Text line(text.substr(0, std::min(text.find('\n'), text.size()) + 1));
    text.remove_prefix(line.size());
    has_tags = has_tags || line.find('<') != kNone;
    for (Text before; before != line;) {
      before = line;
      if (!has_tags) line = Unescaped(line, ReadStrictEscape);
      line = Normalized(WithPlainCharacters(WithEncodingRepaired(line)), false);
    }
    out += line;
  }
  return out;
}

}  // namespace

std::u32string CleanCaption(std::string_view utf8) {
  const bool plain = std::ranges::all_of(utf8, [](char c) { return absl::ascii_isprint(c) && c != '&'; });
  const Text text = plain ? ToCodePoints(absl::AsciiStrToLower(utf8))
                          : Unescaped(Unescaped(Repaired(ToCodePoints(utf8)), ReadEscape), ReadEscape);
  Text words;
  for (const char32_t c : text) {
    if (u_isUWhiteSpace(static_cast<UChar32>(c)) == 0) {
      words += c;
    } else if (!words.empty() && words.back() != ' ') {
      words += ' ';
    }
  }
  if (words.ends_with(' ')) words.pop_back();
  return plain ? words : FromIcu(ToIcu(words).toLower(icu::Locale::getRoot()));
}

}  // namespace dalle2
