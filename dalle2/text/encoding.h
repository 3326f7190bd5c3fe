// From the bytes of a text file to UTF-8.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace dalle2 {

struct DecodedText {
  std::string text;
  std::string guess;  // The encoding that was assumed, if the bytes did not say. Empty for Unicode.
};

// Reads UTF-8, UTF-16 and UTF-32, with a byte order mark or without. Other bytes are read as `fallback`, or if that is
// empty as the encoding that they most look like, which for short text is Windows-1252.
DecodedText DecodeText(std::string_view bytes, const std::string& fallback = "");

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
