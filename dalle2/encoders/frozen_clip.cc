#include "dalle2/encoders/frozen_clip.h"

#include <cmath>
#include <set>

#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "absl/strings/strip.h"
#include "dalle2/base/hash.h"
#include "dalle2/base/status.h"
#include "dalle2/checkpoint/checkpoint.h"
#include "dalle2/checkpoint/history.h"
#include "dalle2/compat/clip_files.h"
#include "dalle2/config/fields.h"
#include "dalle2/data/batch.h"
#include "dalle2/encoders/pretrained.h"
#include "dalle2/families/clip/clip_run.h"
#include "dalle2/model/clip/clip.h"
#include "dalle2/model/clip/towers.h"
#include "dalle2/nn/frozen.h"
#include "dalle2/nn/layers.h"

namespace dalle2 {
namespace {

absl::Status CheckWeights(const StoredClip& clip, const Network& whole) {
  RETURN_IF_ERROR(BindWeights(whole.Parameters(), clip.weights, clip.weights_file.string()));
  std::set<std::string> known;
  for (const NamedParameter& named : whole.Parameters()) known.insert(named.name);
  for (const auto& entry : clip.weights) {
    if (!known.contains(entry.first))
      return BadInput(clip.weights_file.string(), " has ", entry.first,
                      ", which is no part of CLIP's own architecture.");
  }
  return absl::OkStatus();
}

uint64_t Fingerprint(const StoredClip& clip, std::vector<NamedParameter> parameters) {
  // The shapes say the rest of the config.
  uint64_t hash =
      Hash(Hash(clip.config.vision().heads(), clip.config.text().heads()), clip.config.quick_gelu() ? 1 : 0);
  for (int c = 0; c < 3; ++c)
    hash = Hash(Hash(hash, std::llround(clip.config.vision().mean(c) * 1e5)),
                std::llround(clip.config.vision().std(c) * 1e5));
  std::erase_if(parameters, [](const NamedParameter& named) { return named.name == "logit_scale"; });
  return FingerprintWeights(parameters, hash);
}

TensorMap RunTower(const Network& tower, const TensorMap& inputs, const Executor::Options& options) {
  for (const NamedParameter& named : tower.Parameters())
    MoveWeights({named}, options.device, FrozenClip::TypeOf(named.name, options.precision));
  return Infer(tower, inputs, Rng(0, options.device), options);
}

}  // namespace

at::ScalarType FrozenClip::TypeOf(std::string_view matrix, at::ScalarType precision) {
  return absl::StrContains(matrix, "embedding") ? at::kFloat : precision;
}

absl::StatusOr<Path> FrozenClip::Fetch(const EncoderConfig& encoder, const Path& run_folder) {
  const std::string known = Exists(encoder.clip()) ? "" : HubModelOf(absl::StripPrefix(encoder.clip(), "hf-hub:"));
  return FindPretrained("encoder.clip", known.empty() ? encoder.clip() : known, encoder, run_folder, ChooseClipFiles,
                        ", or one of " + absl::StrJoin(KnownClipNames(), ", "));
}

absl::StatusOr<std::shared_ptr<const FrozenClip>> FrozenClip::Load(const EncoderConfig& encoder,
                                                                   const Path& run_folder) {
  ASSIGN_OR_RETURN(const Path path, Fetch(encoder, run_folder));
  const bool own =
      encoder.clip().starts_with("stage:") || Exists(path / "checkpoints") || Exists(path / "manifest.textproto");
  absl::StatusOr<StoredClip> stored = own ? ReadClipRun(path) : ReadClip(path);
  RETURN_IF_ERROR(At("encoder.clip", stored.status()));
  RETURN_IF_ERROR(At(path.string(), CheckBounds(stored->config)));
  const absl::StatusOr<ClipConfig> resolved = ResolveClip(stored->config, stored->image_size);
  RETURN_IF_ERROR(At(path.string(), resolved.status()));
  stored->config = *resolved;
  const Network whole = BuildClip(stored->config, stored->image_size);
  RETURN_IF_ERROR(CheckWeights(*stored, whole));

  std::shared_ptr<FrozenClip> clip(new FrozenClip());
  if (!stored->merges.empty()) {
    absl::StatusOr<ClipTokenizer> tokenizer = ClipTokenizer::Create(stored->merges);
    RETURN_IF_ERROR(At((path / "merges.txt").string(), tokenizer.status()));
    clip->own_tokenizer_ = *std::move(tokenizer);
  }
  clip->tokenizer_ = clip->own_tokenizer_ ? &*clip->own_tokenizer_ : &ClipTokenizer::BuiltIn();
  if (clip->tokenizer_->vocab_size() != resolved->text().vocab_size()) {
    return BadInput(path.string(), " has ", resolved->text().vocab_size(), " tokens, and its tokenizer has ",
                    clip->tokenizer_->vocab_size(), ". Put the model's own merges.txt beside it.");
  }
  clip->identity_ = {Identity("CLIP", encoder.clip(), Fingerprint(*stored, whole.Parameters())),
                     Identity("tokenizer", encoder.clip(), clip->tokenizer_->fingerprint())};

  clip->config_ = *resolved;
  clip->image_size_ = stored->image_size;
  clip->weights_ = std::move(stored->weights);
  AddImageTower(*resolved, clip->image_size_, clip->image_tower_);
  AddTextTower(*resolved, /*with_encodings=*/true, clip->text_tower_);
  for (const Network* tower : {&clip->image_tower_, &clip->text_tower_}) {
    for (const auto& [name, parameter] : tower->Parameters()) parameter->value = clip->weights_.at(name);
  }
  return clip;
}

absl::Status FrozenClip::CheckFits(const ClipConfig& clip, const SampleSpec& spec) {
  if (const int64_t wanted = std::max(spec.image_embed_dim, spec.text_embed_dim);
      wanted > 0 && wanted != clip.embed_dim()) {
    return BadInput("encoder.clip's embeddings have length ", clip.embed_dim(), ", and the model takes ", wanted,
                    ". Change one: the model's key is decoder.unet.image_embed_dim or prior.net.dim.");
  }
  if (spec.text_encoding_dim > 0 && spec.text_encoding_dim != clip.text().width()) {
    return BadInput("encoder.clip's text encodings have length ", clip.text().width(), ", and the model takes ",
                    spec.text_encoding_dim,
                    ". Set decoder.unet.text_embed_dim to that, or prior.condition_on_text_encodings=false.");
  }
  return absl::OkStatus();
}

absl::StatusOr<SampleSpec> FrozenClip::WithOwnInputs(SampleSpec spec) const {
  RETURN_IF_ERROR(CheckFits(config_, spec));
  spec.clip_image_size = image_size_;
  spec.context_length = config_.text().context_length();
  spec.tokenizer = tokenizer_;
  return spec;
}

at::Tensor FrozenClip::Similarity(const at::Tensor& pictures, const at::Tensor& tokens,
                                  const Executor::Options& options) const {
  const at::Tensor resized = at::_upsample_bicubic2d_aa(AsRgb(pictures), {image_size_, image_size_}, false).clamp(0, 1);
  const TensorMap both = Encode({{"clip_image", resized}, {"tokens", tokens}}, options);
  return Cosine(both.at("image_embed"), both.at("text_embed"));
}

TensorMap FrozenClip::Encode(TensorMap batch, const Executor::Options& options) const {
  if (const auto image = batch.extract(keys::kClipImage))
    batch.merge(RunTower(image_tower_, {{"image", image.mapped()}}, options));
  if (const auto tokens = batch.extract(keys::kTokens))
    batch.merge(RunTower(text_tower_, {{"tokens", tokens.mapped()}}, options));
  return batch;
}

}  // namespace dalle2
