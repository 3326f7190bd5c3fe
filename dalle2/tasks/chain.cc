#include "dalle2/tasks/chain.h"

#include "dalle2/base/status.h"
#include "dalle2/checkpoint/frozen.h"
#include "dalle2/checkpoint/recipe_folder.h"

namespace dalle2 {
namespace {

std::vector<Chain::Stage> Users(const Chain& chain) {
  std::vector<Chain::Stage> users = chain.decoders;
  if (chain.prior) users.insert(users.begin(), *chain.prior);
  return users;
}

absl::StatusOr<std::vector<FrozenModel>> SharedByAll(const Chain& chain) {
  std::vector<FrozenModel> frozen;
  for (Chain::Stage& stage : Users(chain)) {
    std::erase_if(stage.frozen, [](const FrozenModel& model) { return model.kind() == "VAE"; });
    RETURN_IF_ERROR(
        MergeFrozen(stage.frozen, stage.folder.string() + " with", "an earlier stage was trained with", frozen));
  }
  return frozen;
}

// The stage's encoder section, with paths as its checkpoint recorded them, and then with what is given.
EncoderConfig Located(const Chain::Stage& stage, const EncoderConfig& given) {
  EncoderConfig encoder = stage.config.encoder();
  for (const FrozenModel& model : stage.frozen) {
    if (model.kind() == "CLIP") encoder.set_clip(model.source());
    if (model.kind() == "T5") encoder.set_t5(model.source());
    if (model.kind() == "VAE") encoder.set_vae(model.source());
    if (model.kind() == "tokenizer" && !encoder.tokenizer().empty()) encoder.set_tokenizer(model.source());
  }
  encoder.MergeFrom(given);
  return encoder;
}

absl::Status Compare(const std::vector<FrozenModel>& loaded, std::vector<FrozenModel> known) {
  return MergeFrozen(loaded, "sampling has", "the checkpoint was trained with", known);
}

}  // namespace

absl::StatusOr<Chain> Chain::Open(const std::string& list) {
  ASSIGN_OR_RETURN(const std::vector<Path> folders, FindCheckpoints(list));
  Chain chain;
  std::map<std::tuple<bool, int, Config::ModelCase>, std::optional<Stage>> decoders;
  const std::map<Config::ModelCase, std::optional<Stage>*> others = {
      {Config::kClip, &chain.clip}, {Config::kVae, &chain.vae}, {Config::kPrior, &chain.prior}};
  for (const Path& folder : folders) {
    ASSIGN_OR_RETURN(const Manifest manifest, ReadManifest(folder));
    const Stage stage = {folder, manifest.step(), manifest.config(), FrozenOf(manifest)};
    const Config::ModelCase kind = stage.config.model_case();
    std::optional<Stage>& place =
        others.contains(kind) ? *others.at(kind) : decoders[{stage.from_size() > 0, stage.size(), kind}];
    if (place) LOG(INFO) << folder.string() << " takes the place of " << place->folder.string() << ".";
    place = stage;
  }
  for (const auto& [key, stage] : decoders) {
    const Stage* before = chain.decoders.empty() ? nullptr : &chain.decoders.back();
    if (before != nullptr ? before->config.model_case() != stage->config.model_case()
                          : chain.prior && !stage->config.has_decoder())
      return BadInput(stage->folder.string(), " is of another family than the stages before it. Give those of one.");
    if (const int takes = stage->from_size(); before != nullptr && takes != before->size()) {
      return BadInput(before->folder.string(), " draws ", before->size(), " pixels, and ", stage->folder.string(),
                      takes == 0 ? " is no upsampler" : absl::StrCat(" enlarges ", takes),
                      ". Give stages that follow one another.");
    }
    chain.decoders.push_back(*stage);
  }
  RETURN_IF_ERROR(SharedByAll(chain).status());
  return chain;
}

std::vector<Chain::Stage*> Chain::stages() {
  std::vector<Stage*> all;
  if (prior) all.push_back(&*prior);
  for (Stage& stage : decoders) all.push_back(&stage);
  return all;
}

absl::StatusOr<Encoders> Chain::LoadReaders(const EncoderConfig& given, SampleSpec& spec) const {
  ASSIGN_OR_RETURN(const std::vector<FrozenModel> frozen, SharedByAll(*this));
  for (Stage& stage : Users(*this)) {
    *stage.config.mutable_encoder() = Located(stage, given);
    if (given.clip().empty() && clip) stage.config.mutable_encoder()->set_clip(clip->folder);
    EncoderConfig encoder = EncodersInUse(stage.config);
    encoder.clear_vae();
    if (EncoderNames(encoder).empty() && !stage.config.has_dalle()) continue;
    ASSIGN_OR_RETURN(Encoders loaded, Encoders::Load(stage.config, encoder, stage.folder / "../..", spec));
    LOG_IF(WARNING, frozen.empty()) << "no checkpoint records its encoder, so nothing shows that "
                                    << loaded.identity[0].source() << " is the right one.";
    RETURN_IF_ERROR(Compare(loaded.identity, frozen));
    return loaded;
  }
  const bool t5 = !decoders.empty() && decoders[0].config.has_imagen();
  return BadInput("that needs a ", t5 ? "T5" : "CLIP",
                  ", and no checkpoint says which made its embeddings. Name it with encoder.", t5 ? "t5" : "clip",
                  "=..., or give the embeddings as .npy files.");
}

absl::StatusOr<std::shared_ptr<const FrozenVae>> Chain::LoadVae(const Stage& stage, const EncoderConfig& given) const {
  if (EncodersInUse(stage.config).vae().empty()) return nullptr;
  const std::string name = given.vae().empty() && vae ? vae->folder.string() : Located(stage, given).vae();
  ASSIGN_OR_RETURN(std::shared_ptr<const FrozenVae> loaded, FrozenVae::Load(name, stage.folder / "../.."));
  RETURN_IF_ERROR(Compare({loaded->identity()}, stage.frozen));
  RETURN_IF_ERROR(loaded->CheckFits(stage.config));
  return loaded;
}

absl::StatusOr<std::shared_ptr<const FrozenClip>> Chain::LoadAnyClip(const EncoderConfig& given) const {
  for (const Stage& stage : Users(*this)) {
    EncoderConfig encoder = Located(stage, given);
    if (given.clip().empty() && clip) encoder.set_clip(clip->folder);
    if (!encoder.clip().empty()) return FrozenClip::Load(encoder, stage.folder / "../..");
  }
  return BadInput("that needs a CLIP. Name one, as in encoder.clip=ViT-B/32.");
}

}  // namespace dalle2
