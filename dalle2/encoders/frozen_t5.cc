#include "dalle2/encoders/frozen_t5.h"

#include <set>

#include "dalle2/base/status.h"
#include "dalle2/compat/weights_file.h"
#include "dalle2/data/batch.h"
#include "dalle2/encoders/pretrained.h"
#include "dalle2/io/formats/json.h"
#include "dalle2/io/formats/model_files.h"
#include "dalle2/model/t5/t5.h"
#include "dalle2/nn/frozen.h"
#include "dalle2/text/encoding.h"
#include "dalle2/text/t5_tokenizer.h"
#include "dalle2/text/unigram_json.h"

namespace dalle2 {
namespace {

std::vector<std::string> ChooseFiles(const std::set<std::string>& names) {
  std::vector<std::string> chosen = ChooseWeightFiles(names);
  if (chosen.empty() || !names.contains("config.json") || !names.contains("spiece.model")) return {};
  chosen.insert(chosen.end(), {"config.json", "spiece.model"});
  return chosen;
}

// `folder` is a T5's own, or that of a pipeline of diffusers.
FrozenT5::Files FilesIn(const Path& folder) {
  const bool is_pipeline = Exists(folder / "model_index.json");
  const Path tokenizer = is_pipeline ? folder / "tokenizer" : folder;
  const bool has_only_json = !Exists(tokenizer / "spiece.model") && Exists(tokenizer / "tokenizer.json");
  return {is_pipeline ? folder / "text_encoder" : folder,
          tokenizer / (has_only_json ? "tokenizer.json" : "spiece.model")};
}

absl::StatusOr<std::unique_ptr<Tokenizer>> ReadTokenizer(const Path& file, bool lowercase) {
  ASSIGN_OR_RETURN(const std::string contents, ReadFile(file));
  const absl::StatusOr<std::string> pieces = file.extension() == ".json" ? SentencePieceModelOf(contents) : contents;
  RETURN_IF_ERROR(At(file.string(), pieces.status()));
  absl::StatusOr<std::unique_ptr<Tokenizer>> tokenizer = MakeT5Tokenizer(*pieces, lowercase);
  RETURN_IF_ERROR(At(file.string(), tokenizer.status()));
  return tokenizer;
}

absl::StatusOr<T5Shape> ReadShape(const Path& file) {
  ASSIGN_OR_RETURN(const std::string text, ReadFile(file));
  ASSIGN_OR_RETURN(const nlohmann::json json, ParseShallowJson(DecodeText(text).text));
  try {
    const std::string kind = json.value("feed_forward_proj", "relu");
    if (json.value("model_type", "t5") != "t5" || (kind != "relu" && kind != "gated-gelu"))
      return BadInput("it is not a T5 with relu or gated-gelu, and only those can be used.");
    const T5Shape shape = {GetInt(json.at("vocab_size")),
                           GetInt(json.at("d_model")),
                           GetInt(json.at("num_heads")),
                           GetInt(json.at("d_kv")),
                           GetInt(json.at("d_ff")),
                           GetInt(json.at("num_layers")),
                           GetInt(json.value("relative_attention_num_buckets", nlohmann::json(32))),
                           GetInt(json.value("relative_attention_max_distance", nlohmann::json(128))),
                           json.value("layer_norm_epsilon", 1e-6),
                           kind != "relu"};
    const auto [least, most] = std::minmax({shape.vocab_size, shape.dim, shape.heads, shape.head_dim, shape.ff_dim,
                                            shape.layers, shape.buckets / 4, shape.max_distance - shape.buckets / 4});
    if (least < 1 || most > 10'000'000 || shape.layers > 1000) return BadInput("it has a size that no T5 can have.");
    return shape;
  } catch (const nlohmann::json::exception& error) {
    return BadInput("it is not the config of a T5 (", error.what(), ").");
  }
}

}  // namespace

absl::StatusOr<Path> FrozenT5::Fetch(const EncoderConfig& encoder) {
  return FindPretrained("encoder.t5", encoder.t5(), encoder, "", ChooseFiles, ", such as google/t5-v1_1-base");
}

absl::StatusOr<T5Shape> FrozenT5::ShapeOf(EncoderConfig encoder) {
  for (const auto& [size, dim, heads, ff_dim, layers] : {std::tuple{"small", 512, 6, 1024, 8},
                                                         {"base", 768, 12, 2048, 12},
                                                         {"large", 1024, 16, 2816, 24},
                                                         {"xl", 2048, 32, 5120, 24},
                                                         {"xxl", 4096, 64, 10240, 24}}) {
    if (encoder.t5() == absl::StrCat("google/t5-v1_1-", size) || encoder.t5() == absl::StrCat("google/flan-t5-", size))
      return T5Shape{32128, dim, heads, 64, ff_dim, layers, 32, 128, 1e-6, /*gated=*/true};
  }
  encoder.set_offline(true);
  ASSIGN_OR_RETURN(const Path folder, Fetch(encoder));
  return ReadShape(FilesIn(folder).model / "config.json");
}

absl::StatusOr<std::shared_ptr<const FrozenT5>> FrozenT5::Load(const EncoderConfig& encoder) {
  ASSIGN_OR_RETURN(const Path found, Fetch(encoder));
  const Files files = FilesIn(found);
  const Path& folder = files.model;
  const absl::StatusOr<T5Shape> shape = ReadShape(folder / "config.json");
  RETURN_IF_ERROR(At("encoder.t5: " + (folder / "config.json").string(), shape.status()));
  std::shared_ptr<FrozenT5> t5(new FrozenT5());
  t5->files_ = files;
  ASSIGN_OR_RETURN(t5->tokenizer_, ReadTokenizer(files.tokenizer, encoder.t5_lowercase()));
  if (t5->tokenizer_->vocab_size() > shape->vocab_size) {
    return BadInput(folder.string(), " has ", shape->vocab_size, " tokens, and its tokenizer has ",
                    t5->tokenizer_->vocab_size(), ". Put the model's own spiece.model beside it.");
  }
  ASSIGN_OR_RETURN(
      TensorMap weights,
      ReadModelFolder(
          folder, [](std::string_view name) { return name.starts_with("encoder.") || name == "shared.weight"; }));
  if (const auto table = weights.extract("encoder.embed_tokens.weight"))
    weights.emplace("shared.weight", table.mapped());
  t5->dim_ = shape->dim;
  t5->network_ = BuildT5(*shape);
  RETURN_IF_ERROR(BindWeights(t5->network_.Parameters(), weights, folder.string()));
  t5->identity_ = {Identity("T5", encoder.t5(), FingerprintWeights(t5->network_.Parameters(), shape->max_distance)),
                   Identity("tokenizer", encoder.t5(), t5->tokenizer_->fingerprint())};
  if (encoder.t5_lowercase()) t5->identity_[0].set_lowercase(true);
  return t5;
}

TensorMap FrozenT5::weights() const {
  TensorMap weights;
  for (const auto& [name, parameter] : network_.Parameters()) weights[name] = parameter->value;
  return weights;
}

absl::StatusOr<SampleSpec> FrozenT5::WithOwnInputs(SampleSpec spec, std::string_view dim_key) const {
  spec.tokenizer = tokenizer_.get();
  if (spec.text_encoding_dim == 0 || spec.text_encoding_dim == dim_) return spec;
  return BadInput("encoder.t5's encodings have length ", dim_, ", and the model takes ", spec.text_encoding_dim,
                  ". Set ", dim_key, "=", dim_, ".");
}

at::Tensor FrozenT5::EncodeEmptyCaption() const {
  const at::Tensor tokens = at::zeros({1, 2}, at::kLong);
  tokenizer_->Encode("", {tokens.data_ptr<int64_t>(), 2});
  return Encode(ToModelInput({{keys::kTokens, tokens}}, at::kCPU), {}).at(keys::kTextEncodings)[0].contiguous();
}

TensorMap FrozenT5::Encode(TensorMap batch, Executor::Options options) const {
  const auto tokens = batch.extract(keys::kTokens);
  if (tokens.empty()) return batch;
  if (options.precision == at::kHalf) options.precision = at::kFloat;
  MoveWeights(network_.Parameters(), options.device, options.precision);
  const at::Tensor used = tokens.mapped().slice(1, 0, batch.at(keys::kTokenCounts).max().item<int64_t>());
  batch.merge(Infer(network_, {{"tokens", used}}, Rng(0, options.device), options));
  return batch;
}

}  // namespace dalle2
