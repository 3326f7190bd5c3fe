#include "dalle2/text/encoding.h"

#include <unicode/bytestream.h>
#include <unicode/normalizer2.h>
#include <unicode/ucnv.h>
#include <unicode/ucnv_cb.h>
#include <unicode/unistr.h>
#include <unicode/utf8.h>

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/str_split.h"

namespace dalle2 {
namespace {

// A negative number stands for bytes that are not UTF-8.
UChar32 TakeCodePoint(std::string_view& text) {
  int32_t used = 0;
  UChar32 c = 0;
  U8_NEXT(text.data(), used, static_cast<int32_t>(std::min<size_t>(text.size(), 4)), c);  // NOLINT
  text.remove_prefix(used);
  return c;
}

// ICU calls this for bytes that do not decode. Its default would write U+001A in some encodings, and count nothing.
void CountAndReplace(const void* errors, UConverterToUnicodeArgs* arguments, const char* /*bytes*/, int32_t /*length*/,
                     UConverterCallbackReason reason, UErrorCode* status) {
  if (reason > UCNV_IRREGULAR) return;  // The converter is being reset, closed or cloned.
  ++*static_cast<int64_t*>(const_cast<void*>(errors));
  *status = U_ZERO_ERROR;
  ucnv_cbToUWriteUChars(arguments, u"\uFFFD", 1, 0, status);
}

}  // namespace

DecodedText DecodeText(std::string_view bytes, const std::string& encoding) {
  const char* start = bytes.data();
  const auto size = static_cast<int32_t>(bytes.size());
  UErrorCode status = U_ZERO_ERROR;
  const char* name = encoding.empty() ? ucnv_detectUnicodeSignature(start, size, nullptr, &status) : encoding.c_str();
  DecodedText decoded;
  const icu::LocalUConverterPointer converter(ucnv_open(name == nullptr ? "UTF-8" : name, &status));
  ucnv_setToUCallBack(converter.getAlias(), CountAndReplace, &decoded.errors, nullptr, nullptr, &status);
  icu::UnicodeString text(start, size, converter.getAlias(), status);
  if (U_FAILURE(status) != 0) ++decoded.errors;
  if (text.charAt(0) == u'\uFEFF') text.remove(0, 1);
  text.toUTF8String(decoded.text);
  return decoded;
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
