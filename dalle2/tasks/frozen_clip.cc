#include "dalle2/tasks/frozen_clip.h"

#include <cmath>
#include <set>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "absl/strings/strip.h"
#include "crc32c/crc32c.h"
#include "dalle2/base/hash.h"
#include "dalle2/base/status.h"
#include "dalle2/checkpoint/checkpoint.h"
#include "dalle2/checkpoint/history.h"
#include "dalle2/compat/clip_files.h"
#include "dalle2/config/fields.h"
#include "dalle2/io/hub.h"
#include "dalle2/model/clip/clip.h"
#include "dalle2/model/clip/towers.h"

namespace dalle2 {
namespace {

absl::StatusOr<StoredClip> ReadOwnRun(const Path& folder) {
  ASSIGN_OR_RETURN(const Path found, FindCheckpoint(folder));
  ASSIGN_OR_RETURN(CheckpointReader reader, CheckpointReader::Open(found));
  const Config& config = reader.manifest().config();
  if (!config.has_clip()) return BadInput(found.string(), " is not a checkpoint of a CLIP.");
  StoredClip clip = {.config = config.clip(), .image_size = config.data().image_size(), .weights_file = found};
  const Network network = BuildClip(clip.config, clip.image_size);
  for (const auto& [name, parameter] : network.Parameters()) clip.weights[name] = at::empty(parameter->shape);
  RETURN_IF_ERROR(reader.ReadWeights(clip.weights, /*averaged=*/true).status());
  return clip;
}

absl::Status CheckWeights(const StoredClip& clip) {
  const Network whole = BuildClip(clip.config, clip.image_size);
  std::set<std::string> known;
  for (const auto& [name, parameter] : whole.Parameters()) {
    known.insert(name);
    if (const auto found = clip.weights.find(name);
        found == clip.weights.end() || found->second.sizes() != parameter->shape) {
      return BadInput(clip.weights_file.string(), " has no ", name, " of shape [",
                      absl::StrJoin(parameter->shape, ", "), "], which its config needs.");
    }
  }
  for (const auto& entry : clip.weights) {
    if (!known.contains(entry.first))
      return BadInput(clip.weights_file.string(), " has ", entry.first,
                      ", which is no part of CLIP's own architecture.");
  }
  return absl::OkStatus();
}

uint64_t Fingerprint(const StoredClip& clip) {
  // The shapes say the rest of the config.
  uint64_t hash =
      Hash(Hash(clip.config.vision().heads(), clip.config.text().heads()), clip.config.quick_gelu() ? 1 : 0);
  for (int c = 0; c < 3; ++c)
    hash = Hash(Hash(hash, std::llround(clip.config.vision().mean(c) * 1e5)),
                std::llround(clip.config.vision().std(c) * 1e5));
  for (const auto& [name, tensor] : clip.weights) {
    if (name != "logit_scale")
      hash = Hash(Hash(hash, name), crc32c::Crc32c(static_cast<const char*>(tensor.data_ptr()), tensor.nbytes()));
  }
  return hash;
}

TensorMap RunTower(const Network& tower, const TensorMap& inputs, const Executor::Options& options) {
  for (const auto& [name, parameter] : tower.Parameters()) {
    if (parameter->value.device() != options.device) parameter->value = ToDevice(parameter->value, options.device);
  }
  return Infer(tower, inputs, Rng(0, options.device), options);
}

}  // namespace

FrozenModel IdentityOf(const ClipTokenizer& tokenizer, std::string_view source) {
  FrozenModel model;
  model.set_kind("tokenizer");
  model.set_source(source);
  model.set_fingerprint(tokenizer.fingerprint());
  return model;
}

absl::StatusOr<Path> FrozenClip::Fetch(const EncoderConfig& encoder, const Path& run_folder) {
  std::string_view name = encoder.clip();
  Path local = ResolveStage(name, run_folder);
  if (name.starts_with("stage:") || Exists(local)) return local;
  absl::ConsumePrefix(&name, "hf-hub:");
  const std::string known = HubModelOf(name);
  const auto is_plain = [](char c) { return absl::ascii_isalnum(c) || absl::StrContains("/-_.", c); };
  if (known.empty() && (std::ranges::count(name, '/') != 1 || !absl::ascii_isalnum(name[0]) ||
                        name.starts_with("ViT-") || !std::ranges::all_of(name, is_plain))) {
    return BadInput("encoder.clip: there is no ", name,
                    ". Give its folder, OWNER/NAME on the Hugging Face hub, or one of ",
                    absl::StrJoin(KnownClipNames(), ", "), ".");
  }
  Hub hub = Hub::FromEnvironment(CurrentEnvironment());
  hub.offline = hub.offline || encoder.offline();
  if (encoder.has_cache_dir()) hub.cache = encoder.cache_dir();
  absl::StatusOr<Path> folder = FetchModel(hub, known.empty() ? std::string(name) : known, ChooseClipFiles);
  RETURN_IF_ERROR(At(known.empty() ? "encoder.clip is no folder here, so it is looked for on the hub" : "encoder.clip",
                     folder.status()));
  return folder;
}

absl::StatusOr<std::shared_ptr<const FrozenClip>> FrozenClip::Load(const EncoderConfig& encoder,
                                                                   const Path& run_folder) {
  ASSIGN_OR_RETURN(const Path path, Fetch(encoder, run_folder));
  const bool own =
      encoder.clip().starts_with("stage:") || Exists(path / "checkpoints") || Exists(path / "manifest.textproto");
  absl::StatusOr<StoredClip> stored = own ? ReadOwnRun(path) : ReadClip(path);
  RETURN_IF_ERROR(At("encoder.clip", stored.status()));
  RETURN_IF_ERROR(At(path.string(), CheckBounds(stored->config)));
  const absl::StatusOr<ClipConfig> resolved = ResolveClip(stored->config, stored->image_size);
  RETURN_IF_ERROR(At(path.string(), resolved.status()));
  stored->config = *resolved;
  RETURN_IF_ERROR(CheckWeights(*stored));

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
  const std::string source =
      Exists(encoder.clip()) ? std::filesystem::absolute(path).lexically_normal().string() : encoder.clip();
  FrozenModel& model = clip->identity_.emplace_back();
  model.set_kind("CLIP");
  model.set_source(source);
  model.set_fingerprint(Fingerprint(*stored));
  clip->identity_.push_back(IdentityOf(*clip->tokenizer_, source));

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

absl::Status FrozenClip::Offer(SampleSpec& spec) const {
  spec.clip_image_size = image_size_;
  spec.context_length = config_.text().context_length();
  spec.tokenizer = tokenizer_;
  if (const int64_t wanted = std::max(spec.image_embed_dim, spec.text_embed_dim);
      wanted > 0 && wanted != config_.embed_dim()) {
    return BadInput("encoder.clip's embeddings have length ", config_.embed_dim(), ", and the model takes ", wanted,
                    ". Change one: the model's key is decoder.unet.image_embed_dim or prior.net.dim.");
  }
  if (spec.text_encoding_dim > 0 && spec.text_encoding_dim != config_.text().width()) {
    return BadInput("encoder.clip's text encodings have length ", config_.text().width(), ", and the model takes ",
                    spec.text_encoding_dim,
                    ". Set decoder.unet.text_embed_dim to that, or prior.condition_on_text_encodings=false.");
  }
  return absl::OkStatus();
}

TensorMap FrozenClip::Encode(TensorMap batch, const Executor::Options& options) const {
  if (const auto image = batch.extract("clip_image"))
    batch.merge(RunTower(image_tower_, {{"image", image.mapped()}}, options));
  if (const auto tokens = batch.extract("tokens"))
    batch.merge(RunTower(text_tower_, {{"tokens", tokens.mapped()}}, options));
  return batch;
}

}  // namespace dalle2
