#pragma once

#include <algorithm>
#include <cstdint>
#include <span>
#include <string_view>

namespace dalle2 {

class Tokenizer {
 public:
  virtual ~Tokenizer() = default;

  virtual int64_t vocab_size() const = 0;
  virtual uint64_t fingerprint() const = 0;

  // Writes the text's tokens and then zeros. Returns false if the text had to be cut.
  virtual bool Encode(std::string_view utf8, std::span<int64_t> out) const = 0;
};

// The same for tokens that are known.
inline bool CopyTokens(std::span<const int32_t> ids, std::span<int64_t> out) {
  std::fill(std::copy_n(ids.begin(), std::min(ids.size(), out.size()), out.begin()), out.end(), 0);
  return ids.size() <= out.size();
}

}  // namespace dalle2
