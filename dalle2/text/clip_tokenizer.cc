#include "dalle2/text/clip_tokenizer.h"

#include <unicode/uchar.h>

#include <algorithm>
#include <array>

#include "absl/strings/str_split.h"
#include "dalle2/assets/assets.h"
#include "dalle2/base/hash.h"
#include "dalle2/base/status.h"
#include "dalle2/text/cleaning.h"
#include "dalle2/text/encoding.h"

namespace dalle2 {
namespace {

constexpr int32_t kEndOfWord = 256;  // Added to the id of a word's last byte.

constexpr bool IsPrintable(int byte) { return (byte > 32 && byte < 127) || (byte > 160 && byte != 173); }

// The printable bytes come first.
constexpr std::array<int32_t, 256> kByteIds = [] {
  std::array<int32_t, 256> ids{};
  int32_t next = 0;
  for (const bool printable : {true, false}) {
    for (int byte = 0; byte < 256; ++byte) {
      if (IsPrintable(byte) == printable) ids[byte] = next++;
    }
  }
  return ids;
}();

enum class Kind { kSpace, kLetter, kNumber, kOther };

Kind KindOf(char32_t c) {
  const uint32_t category = U_GET_GC_MASK(static_cast<UChar32>(c));
  if ((category & U_GC_L_MASK) != 0) return Kind::kLetter;
  if ((category & U_GC_N_MASK) != 0) return Kind::kNumber;
  return c == ' ' ? Kind::kSpace : Kind::kOther;
}

// A word is an English contraction, a run of letters, one digit, or a run of anything else.
size_t WordLength(std::u32string_view text) {
  for (const std::u32string_view ending : {U"'s", U"'t", U"'re", U"'ve", U"'m", U"'ll", U"'d"}) {
    if (text.starts_with(ending)) return ending.size();
  }
  const Kind kind = KindOf(text[0]);
  if (kind == Kind::kNumber) return 1;
  return std::ranges::find_if(text, [kind](char32_t c) { return KindOf(c) != kind; }) - text.begin();
}

}  // namespace

const ClipTokenizer& ClipTokenizer::BuiltIn() {
  static const auto& tokenizer = *new ClipTokenizer(Create(ClipMerges()).value());
  return tokenizer;
}

const ClipTokenizer& ClipTokenizer::Bare() {
  static const ClipTokenizer& bare = []() -> const ClipTokenizer& {
    auto& copy = *new ClipTokenizer(BuiltIn());
    copy.bare_ = true;
    return copy;
  }();
  return bare;
}

absl::StatusOr<ClipTokenizer> ClipTokenizer::Create(std::string_view merges) {
  // The file spells a byte that is not printable as a character from U+0100 on.
  absl::flat_hash_map<std::string, int32_t> ids;
  char32_t stand_in = 256;
  for (int byte = 0; byte < 256; ++byte) {
    const std::string spelling = ToUtf8(std::u32string(1, IsPrintable(byte) ? byte : stand_in++));
    ids[spelling] = kByteIds[byte];
    ids[spelling + "</w>"] = kByteIds[byte] + kEndOfWord;
  }
  ClipTokenizer tokenizer;
  for (const std::string_view line : SplitLines(merges)) {
    if (line.starts_with("#version")) continue;
    const std::pair<std::string_view, std::string_view> pair = absl::StrSplit(line, ' ');
    const auto id = static_cast<int32_t>(512 + tokenizer.merges_.size());
    if (!ids.contains(pair.first) || !ids.contains(pair.second) ||
        !tokenizer.merges_.emplace(std::pair(ids.at(pair.first), ids.at(pair.second)), id).second) {
      return BadInput("merge ", id - 511, " is not a new pair of known tokens. Give the merges.txt of a CLIP.");
    }
    ids[absl::StrCat(pair.first, pair.second)] = id;
    tokenizer.fingerprint_ = Hash(tokenizer.fingerprint_, line);
  }
  return tokenizer;
}

void ClipTokenizer::AppendWord(std::string_view word, std::vector<int32_t>& ids) const {
  const size_t first = ids.size();
  for (const char byte : word) ids.push_back(kByteIds[static_cast<uint8_t>(byte)]);
  ids.back() += kEndOfWord;
  for (;;) {
    auto best = merges_.end();
    for (size_t i = first; i + 1 < ids.size(); ++i) {
      const auto merge = merges_.find(std::pair(ids[i], ids[i + 1]));
      if (merge != merges_.end() && (best == merges_.end() || merge->second < best->second)) best = merge;
    }
    if (best == merges_.end()) return;
    size_t kept = first;
    for (size_t i = first; i < ids.size(); ++i) {
      const bool merged = i + 1 < ids.size() && std::pair(ids[i], ids[i + 1]) == best->first;
      ids[kept++] = merged ? best->second : ids[i];
      if (merged) ++i;
    }
    ids.resize(kept);
  }
}

bool ClipTokenizer::Encode(std::string_view utf8, std::span<int64_t> out) const {
  const std::u32string text = CleanCaption(utf8);
  std::vector<int32_t> ids = {static_cast<int32_t>(vocab_size() - 2)};
  for (std::u32string_view rest = text; !rest.empty() && ids.size() < out.size() + 2;) {
    const size_t length = WordLength(rest);
    if (rest[0] != ' ') AppendWord(ToUtf8(rest.substr(0, length)), ids);
    rest.remove_prefix(length);
  }
  if (bare_) return CopyTokens(std::span(ids).subspan(1), out);
  const size_t end = std::min(ids.size(), out.size() - 1);
  std::fill(std::copy_n(ids.begin(), end, out.begin()), out.end(), 0);
  out[end] = vocab_size() - 1;
  return end == ids.size();
}

}  // namespace dalle2
