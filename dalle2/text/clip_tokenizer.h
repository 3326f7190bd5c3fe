// CLIP's byte-level BPE (Radford et al., 2021).
#pragma once

#include <cstdint>
#include <span>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/status/statusor.h"
#include "dalle2/text/tokenizer.h"

namespace dalle2 {

class ClipTokenizer : public Tokenizer {
 public:
  // OpenAI's, which OpenCLIP's models share.
  static const ClipTokenizer& BuiltIn();
  // The same without the start and the end token, as DALLE-pytorch uses it.
  static const ClipTokenizer& Bare();
  // From the text of a merges.txt.
  static absl::StatusOr<ClipTokenizer> Create(std::string_view merges);

  // The start and the end token are the last two.
  int64_t vocab_size() const override { return 512 + std::ssize(merges_) + 2; }
  uint64_t fingerprint() const override { return fingerprint_; }

  // Writes the start token, the cleaned text, the end token and then zeros.
  // A caption that spells out a special token is still only text.
  bool Encode(std::string_view utf8, std::span<int64_t> out) const override;

 private:
  ClipTokenizer() = default;
  void AppendWord(std::string_view word, std::vector<int32_t>& ids) const;

  // A merge's result is also its rank: the lowest applies first.
  absl::flat_hash_map<std::pair<int32_t, int32_t>, int32_t> merges_;
  uint64_t fingerprint_ = 0;
  bool bare_ = false;
};

}  // namespace dalle2
