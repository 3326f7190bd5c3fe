#include "dalle2/text/t5_tokenizer.h"

#include <sentencepiece_processor.h>
#include <unicode/locid.h>
#include <unicode/unistr.h>

#include <span>

#include "dalle2/base/hash.h"
#include "dalle2/base/status.h"

namespace dalle2 {
namespace {

std::string Lowercase(std::string_view utf8) {
  std::string lower;
  icu::UnicodeString::fromUTF8(utf8).toLower(icu::Locale::getRoot()).toUTF8String(lower);
  return lower;
}

class T5Tokenizer : public Tokenizer {
 public:
  explicit T5Tokenizer(bool lowercase) : lowercase_(lowercase) {}

  absl::Status Load(std::string_view model) {
    if (!processor_.LoadFromSerializedProto(model).ok() || processor_.pad_id() != 0 || processor_.eos_id() < 1)
      return BadInput("it is not the SentencePiece model of a T5. Download or copy it again.");
    fingerprint_ = Hash(lowercase_ ? 1 : 0, model);
    return absl::OkStatus();
  }

  int64_t vocab_size() const override { return processor_.GetPieceSize(); }
  uint64_t fingerprint() const override { return fingerprint_; }

  bool Encode(std::string_view utf8, std::span<int64_t> out) const override {
    std::vector<int32_t> ids = processor_.EncodeAsIds(lowercase_ ? Lowercase(utf8) : std::string(utf8));
    const bool whole = ids.size() < out.size();
    ids.resize(std::min(ids.size(), out.size() - 1));
    ids.push_back(processor_.eos_id());
    return CopyTokens(ids, out) && whole;
  }

 private:
  bool lowercase_;
  sentencepiece::SentencePieceProcessor processor_;
  uint64_t fingerprint_ = 0;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Tokenizer>> MakeT5Tokenizer(std::string_view model, bool lowercase) {
  auto tokenizer = std::make_unique<T5Tokenizer>(lowercase);
  RETURN_IF_ERROR(tokenizer->Load(model));
  return tokenizer;
}

}  // namespace dalle2
