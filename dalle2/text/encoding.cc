#include "dalle2/text/encoding.h"

#include <unicode/bytestream.h>
#include <unicode/normalizer2.h>
#include <unicode/ucnv.h>
#include <unicode/ucsdet.h>
#include <unicode/unistr.h>
#include <unicode/utf8.h>

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"

namespace dalle2 {
namespace {

constexpr const char* kWestern = "windows-1252";

// A negative number stands for bytes that are not UTF-8.
UChar32 TakeCodePoint(std::string_view& text) {
  int32_t used = 0;
  UChar32 c = 0;
  U8_NEXT(text.data(), used, static_cast<int32_t>(std::min<size_t>(text.size(), 4)), c);  // NOLINT
  text.remove_prefix(used);
  return c;
}

bool IsUtf8(std::string_view bytes) {
  while (!bytes.empty()) {
    if (TakeCodePoint(bytes) < 0) return false;
  }
  return true;
}

std::string Convert(std::string_view bytes, const char* encoding) {
  std::string text;
  return icu::UnicodeString(bytes.data(), static_cast<int32_t>(bytes.size()), encoding).toUTF8String(text);
}

// Without a mark, UTF-16 shows by the zeros of its Latin letters and spaces, all on one side.
const char* WideEncoding(std::string_view bytes) {
  if (bytes.starts_with(std::string_view("\xFF\xFE\0\0", 4)) || bytes.starts_with(std::string_view("\0\0\xFE\xFF", 4)))
    return "UTF-32";
  if (bytes.starts_with("\xFF\xFE") || bytes.starts_with("\xFE\xFF")) return "UTF-16";
  const std::string_view start = bytes.substr(0, 1024);
  int64_t lean = 0;
  for (size_t i = 0; i < start.size(); ++i) lean += start[i] != 0 ? 0 : i % 2 == 0 ? -1 : 1;
  if (bytes.size() % 2 != 0 || std::abs(lean) <= std::ssize(start) / 8) return nullptr;
  return lean > 0 ? "UTF-16LE" : "UTF-16BE";
}

std::string Guess(std::string_view bytes) {
  // Western text is mostly ASCII, with single accents between. A detector takes a short line of it for anything.
  const std::string_view start = bytes.substr(0, 1 << 16);
  const auto high = std::ranges::count_if(start, [](char c) { return c < 0; });
  int64_t in_runs = 0;
  for (size_t i = 2; i < start.size(); ++i) in_runs += start[i] < 0 && start[i - 1] < 0 && start[i - 2] < 0 ? 1 : 0;
  if (high < 6 || 5 * in_runs < high) return kWestern;
  UErrorCode error = U_ZERO_ERROR;
  const icu::LocalUCharsetDetectorPointer detector(ucsdet_open(&error));
  ucsdet_setText(detector.getAlias(), start.data(), static_cast<int32_t>(start.size()), &error);
  const UCharsetMatch* match = ucsdet_detect(detector.getAlias(), &error);
  const std::string name = match == nullptr ? "" : ucsdet_getName(match, &error);
  return IsKnownEncoding(name) && !name.starts_with("UTF") && name != "ISO-8859-1" ? name : kWestern;
}

}  // namespace

DecodedText DecodeText(std::string_view bytes, const std::string& fallback) {
  if (const char* wide = WideEncoding(bytes)) return {Convert(bytes, wide), ""};
  if (absl::ConsumePrefix(&bytes, "\xEF\xBB\xBF")) return {Convert(bytes, "UTF-8"), ""};
  if (IsUtf8(bytes)) return {std::string(bytes), ""};
  if (!fallback.empty()) return {Convert(bytes, fallback.c_str()), ""};
  // A cut in the last character does not make the rest another encoding.
  for (size_t cut = 1; cut <= 3 && cut + 2 < bytes.size(); ++cut) {
    const std::string_view whole = bytes.substr(0, bytes.size() - cut);
    if (IsUtf8(whole) && std::ranges::any_of(whole, [](char c) { return c < 0; })) return {std::string(whole), "UTF-8"};
  }
  const std::string guess = Guess(bytes);
  return {Convert(bytes, guess.c_str()), guess};
}

bool IsKnownEncoding(const std::string& name) {
  UErrorCode error = U_ZERO_ERROR;
  return !name.empty() && icu::LocalUConverterPointer(ucnv_open(name.c_str(), &error)).isValid() != 0;
}

std::vector<std::string_view> SplitLines(std::string_view text) {
  std::vector<std::string_view> lines = absl::StrSplit(text, absl::ByAnyChar("\r\n"), absl::SkipWhitespace());
  for (std::string_view& line : lines) line = absl::StripAsciiWhitespace(line);
  return lines;
}

std::string_view CutText(std::string_view text, size_t bytes) {
  while (bytes > 0 && bytes < text.size() && U8_IS_TRAIL(text[bytes])) --bytes;
  return text.substr(0, bytes);
}

std::string Composed(std::string_view utf8) {
  UErrorCode error = U_ZERO_ERROR;
  std::string composed;
  icu::StringByteSink<std::string> sink(&composed);
  icu::Normalizer2::getNFCInstance(error)->normalizeUTF8(0, utf8, sink, nullptr, error);
  return composed;
}

std::u32string ToCodePoints(std::string_view utf8) {
  std::u32string text;
  while (!utf8.empty()) {
    const UChar32 c = TakeCodePoint(utf8);
    text.push_back(c < 0 ? 0xFFFD : c);
  }
  return text;
}

std::string ToUtf8(std::u32string_view text) {
  std::string utf8;
  return icu::UnicodeString::fromUTF32(reinterpret_cast<const UChar32*>(text.data()), static_cast<int32_t>(text.size()))
      .toUTF8String(utf8);
}

}  // namespace dalle2
