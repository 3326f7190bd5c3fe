#include "dalle2/sampling/cascade.h"

#include "dalle2/base/status.h"
#include "dalle2/checkpoint/frozen.h"
#include "dalle2/checkpoint/history.h"
#include "dalle2/checkpoint/recipe_folder.h"

namespace dalle2 {
namespace {

std::vector<Cascade::Stage> Users(const Cascade& cascade) {
  std::vector<Cascade::Stage> users = cascade.decoders;
  if (cascade.prior) users.insert(users.begin(), *cascade.prior);
  return users;
}

absl::StatusOr<std::vector<FrozenModel>> SharedByAll(const Cascade& cascade) {
  std::vector<FrozenModel> frozen;
  for (Cascade::Stage& stage : Users(cascade)) {
    std::erase_if(stage.frozen,
                  [](const FrozenModel& model) { return model.kind() == "VAE" || model.kind() == "DINOv2"; });
    RETURN_IF_ERROR(
        MergeFrozen(stage.frozen, stage.folder.string() + " with", "an earlier stage was trained with", frozen));
  }
  return frozen;
}

// The stage's encoder section, with paths as its checkpoint recorded them, and then with what is given.
EncoderConfig Located(const Cascade::Stage& stage, const EncoderConfig& given) {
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

absl::StatusOr<Cascade> Cascade::Open(const std::string& list) {
  ASSIGN_OR_RETURN(const std::vector<Path> folders, FindCheckpoints(list));
  return OpenCheckpoints(folders);
}

absl::StatusOr<Cascade> Cascade::OpenCheckpoints(const std::vector<Path>& folders) {
  Cascade cascade;
  using Role = SamplingTraits::Role;
  // In their order: the base model, and then the upsamplers by size.
  std::map<std::tuple<bool, int, std::string>, std::optional<Stage>> decoders;
  const std::map<Role, std::optional<Stage>*> others = {
      {Role::kClip, &cascade.clip}, {Role::kAutoencoder, &cascade.vae}, {Role::kPrior, &cascade.prior}};
  for (const Path& folder : folders) {
    ASSIGN_OR_RETURN(const Manifest manifest, ReadManifest(folder));
    const Stage stage = {folder, manifest.step(), manifest.config(), FrozenOf(manifest)};
    const Role role = stage.traits().role;
    std::optional<Stage>& place = others.contains(role)
                                      ? *others.at(role)
                                      : decoders[{stage.from_size() > 0, stage.size(), stage.family()->name()}];
    if (place) LOG(INFO) << folder.string() << " takes the place of " << place->folder.string() << ".";
    place = stage;
  }
  for (const auto& [key, stage] : decoders) {
    const Stage* before = cascade.decoders.empty() ? nullptr : &cascade.decoders.back();
    const bool follows = before != nullptr ? before->family()->name() == stage->family()->name()
                                           : !cascade.prior || stage->traits().follows_prior;
    if (!follows)
      return BadInput(stage->folder.string(), " is of another family than the stages before it. Give those of one.");
    if (const int takes = stage->from_size(); before != nullptr && takes != before->size()) {
      return BadInput(before->folder.string(), " generates ", before->size(), " pixels, and ", stage->folder.string(),
                      takes == 0 ? " is no upsampler" : absl::StrCat(" enlarges ", takes),
                      ". Give stages that follow one another.");
    }
    cascade.decoders.push_back(*stage);
  }
  RETURN_IF_ERROR(SharedByAll(cascade).status());
  return cascade;
}

std::vector<Cascade::Stage*> Cascade::stages() {
  std::vector<Stage*> all;
  if (prior) all.push_back(&*prior);
  for (Stage& stage : decoders) all.push_back(&stage);
  return all;
}

absl::StatusOr<Encoders> Cascade::LoadTextEncoders(const EncoderConfig& given, const SampleSpec& spec) const {
  ASSIGN_OR_RETURN(const std::vector<FrozenModel> frozen, SharedByAll(*this));
  for (Stage& stage : Users(*this)) {
    *stage.config.mutable_encoder() = Located(stage, given);
    if (given.clip().empty() && clip) stage.config.mutable_encoder()->set_clip(clip->folder);
    const std::shared_ptr<const Family> family = stage.family();
    EncoderConfig encoder = EncodersInUse(*family);
    encoder.clear_vae();
    if (EncoderNames(encoder).empty() && !family->Inputs().tokenizer) continue;
    ASSIGN_OR_RETURN(Encoders loaded, Encoders::Load(*family, encoder, stage.folder / "../..", spec));
    LOG_IF(WARNING, frozen.empty()) << "no checkpoint records its encoder, so nothing shows that "
                                    << loaded.identity[0].source() << " is the right one.";
    RETURN_IF_ERROR(Compare(loaded.identity, frozen));
    return loaded;
  }
  const bool t5 = !decoders.empty() && decoders[0].family()->Inputs().t5;
  return BadInput("that needs a ", t5 ? "T5" : "CLIP",
                  ", and no checkpoint says which made its embeddings. Name it with encoder.", t5 ? "t5" : "clip",
                  "=..., or give the embeddings as .npy files.");
}

absl::StatusOr<std::shared_ptr<const FrozenVae>> Cascade::LoadVae(const Stage& stage,
                                                                  const EncoderConfig& given) const {
  if (!stage.family()->Inputs().vae) return nullptr;
  const EncoderConfig encoder = Located(stage, given);
  const std::string name = given.vae().empty() && vae ? vae->folder.string() : encoder.vae();
  ASSIGN_OR_RETURN(std::shared_ptr<const FrozenVae> loaded, FrozenVae::Load(name, stage.folder / "../..", encoder));
  RETURN_IF_ERROR(Compare({loaded->identity()}, stage.frozen));
  RETURN_IF_ERROR(loaded->CheckFits(*stage.family()));
  return loaded;
}

EncoderConfig Cascade::EncodersOf(const Stage& stage) const {
  const auto placed = [&](const std::string& name, const std::optional<Stage>& own) {
    const Path path = own ? own->folder : ResolveStage(name, stage.folder / "../..");
    return Exists(path) ? std::filesystem::absolute(path).lexically_normal().string() : name;
  };
  EncoderConfig encoder = Located(stage, {});
  if (!encoder.clip().empty()) encoder.set_clip(placed(encoder.clip(), clip));
  if (!encoder.vae().empty()) encoder.set_vae(placed(encoder.vae(), vae));
  return encoder;
}

std::string Cascade::NameOfClip() const {
  if (clip) return clip->folder;
  for (const Stage& stage : Users(*this)) {
    if (const std::string name = Located(stage, {}).clip(); !name.empty())
      return ResolveStage(name, stage.folder / "../..");
  }
  return "";
}

absl::StatusOr<std::shared_ptr<const FrozenClip>> Cascade::LoadAnyClip(const EncoderConfig& given) const {
  for (const Stage& stage : Users(*this)) {
    EncoderConfig encoder = Located(stage, given);
    if (given.clip().empty() && clip) encoder.set_clip(clip->folder);
    if (!encoder.clip().empty()) return FrozenClip::Load(encoder, stage.folder / "../..");
  }
  return BadInput("that needs a CLIP. Name one, as in encoder.clip=ViT-B/32.");
}

}  // namespace dalle2
