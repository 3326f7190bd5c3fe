// From the bytes of a text file to UTF-8.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace dalle2 {

struct DecodedText {
  std::string text;
  int64_t errors = 0;  // How many sequences of bytes did not decode. Each has become U+FFFD.
};

// Decodes the bytes in `encoding`, which IsKnownEncoding must accept. If that is empty, they are in the encoding that
// their byte order mark names, or else in UTF-8. Nothing is guessed, since detectors misread even short UTF-8.
DecodedText DecodeText(std::string_view bytes, const std::string& encoding = "");

bool IsKnownEncoding(const std::string& name);

// The lines that are not blank, trimmed, with any kind of line end.
std::vector<std::string_view> SplitLines(std::string_view text);

// At most `bytes` of UTF-8, ending with a whole character.
std::string_view CutText(std::string_view text, size_t bytes);

// In Unicode's normal form C.
std::string Composed(std::string_view utf8);

std::u32string ToCodePoints(std::string_view utf8);
std::string ToUtf8(std::u32string_view text);

}  // namespace dalle2
