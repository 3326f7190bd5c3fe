#include "dalle2/text/unigram_json.h"

#include <bit>

#include "absl/strings/escaping.h"
#include "dalle2/base/logging.h"
#include "dalle2/base/status.h"
#include "dalle2/io/formats/json.h"
#include "google/protobuf/unknown_field_set.h"

namespace dalle2 {
namespace {

using google::protobuf::UnknownFieldSet;

// The numbers of sentencepiece_model.proto, whose classes the library does not export.
enum ModelField { kPieces = 1, kNormalizer = 3 };
enum PieceField { kText = 1, kScore = 2, kType = 3 };
enum PieceType { kNormal = 1, kUnknown = 2, kControl = 3 };
constexpr int kCharacterMap = 2;  // Of the normalizer.

void AddMessage(int field, const UnknownFieldSet& message, UnknownFieldSet& parent) {
  std::string bytes;
  CHECK(message.SerializeToString(&bytes));
  parent.AddLengthDelimited(field, bytes);
}

PieceType TypeOf(const std::string& piece) {
  if (piece == "<unk>") return kUnknown;
  return piece == "<pad>" || piece == "</s>" ? kControl : kNormal;
}

// SentencePiece's own table of normal forms. The other steps of T5's normalizer trim spaces, as SentencePiece does.
absl::StatusOr<std::string> CharacterMapOf(const nlohmann::json& normalizer) {
  std::string map;
  if (normalizer.is_null()) return map;
  for (const nlohmann::json& step : normalizer.value("normalizers", nlohmann::json::array({normalizer}))) {
    const std::string type = step.at("type");
    if (type == "Strip" || type == "Replace") continue;
    if (type != "Precompiled" || !absl::Base64Unescape(step.at("precompiled_charsmap").get<std::string>(), &map))
      return BadInput("its normalizer is not T5's. Put the model's own spiece.model beside it.");
  }
  return map;
}

}  // namespace

absl::StatusOr<std::string> SentencePieceModelOf(std::string_view tokenizer_json) {
  ASSIGN_OR_RETURN(const nlohmann::json json, ParseShallowJson(tokenizer_json));
  UnknownFieldSet model;
  try {
    for (const nlohmann::json& entry : json.at("model").at("vocab")) {
      const std::string text = entry.at(0);
      // `transformers` adds these after the model's own pieces.
      if (text.starts_with("<extra_id_")) break;
      UnknownFieldSet piece;
      piece.AddLengthDelimited(kText, text);
      piece.AddFixed32(kScore, std::bit_cast<uint32_t>(entry.at(1).get<float>()));
      piece.AddVarint(kType, TypeOf(text));
      AddMessage(kPieces, piece, model);
    }
    UnknownFieldSet normalizer;
    ASSIGN_OR_RETURN(const std::string map, CharacterMapOf(json.at("normalizer")));
    normalizer.AddLengthDelimited(kCharacterMap, map);
    AddMessage(kNormalizer, normalizer, model);
  } catch (const nlohmann::json::exception& error) {
    return BadInput("it is not the tokenizer of a T5 (", error.what(), ").");
  }
  std::string bytes;
  CHECK(model.SerializeToString(&bytes));
  return bytes;
}

}  // namespace dalle2
