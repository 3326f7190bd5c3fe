#include "dalle2/tasks/chain.h"

#include "dalle2/base/status.h"
#include "dalle2/checkpoint/frozen.h"
#include "dalle2/checkpoint/recipe_folder.h"

namespace dalle2 {
namespace {

absl::StatusOr<std::vector<FrozenModel>> FrozenOfAll(const Chain& chain) {
  std::vector<FrozenModel> frozen;
  if (chain.prior) frozen = chain.prior->frozen;
  for (const Chain::Stage& stage : chain.decoders)
    RETURN_IF_ERROR(
        MergeFrozen(stage.frozen, stage.folder.string() + " with", "an earlier stage was trained with", frozen));
  return frozen;
}

}  // namespace

absl::StatusOr<Chain> Chain::Open(const std::string& list) {
  ASSIGN_OR_RETURN(const std::vector<Path> folders, FindCheckpoints(list));
  Chain chain;
  std::map<std::pair<bool, int>, std::optional<Stage>> decoders;
  for (const Path& folder : folders) {
    ASSIGN_OR_RETURN(const Manifest manifest, ReadManifest(folder));
    const Config& config = manifest.config();
    std::optional<Stage>* place = config.has_clip() ? &chain.clip : &chain.prior;
    if (config.has_decoder()) place = &decoders[{config.decoder().has_upsampler(), config.data().image_size()}];
    if (place->has_value()) LOG(INFO) << folder.string() << " takes the place of " << (*place)->folder.string() << ".";
    *place = {folder, manifest.step(), config, FrozenOf(manifest)};
  }
  for (const auto& [key, stage] : decoders) {
    const int before = chain.decoders.empty() ? 0 : chain.decoders.back().config.data().image_size();
    if (const int takes = stage->config.decoder().upsampler().from_size(); before > 0 && takes != before) {
      return BadInput(chain.decoders.back().folder.string(), " draws ", before, " pixels, and ", stage->folder.string(),
                      takes == 0 ? " is no upsampler" : absl::StrCat(" enlarges ", takes),
                      ". Give stages that follow one another.");
    }
    chain.decoders.push_back(*stage);
  }
  RETURN_IF_ERROR(FrozenOfAll(chain).status());
  return chain;
}

std::vector<Chain::Stage*> Chain::stages() {
  std::vector<Stage*> all;
  if (prior) all.push_back(&*prior);
  for (Stage& stage : decoders) all.push_back(&stage);
  return all;
}

absl::StatusOr<std::shared_ptr<const FrozenClip>> Chain::LoadClip(EncoderConfig given) const {
  ASSIGN_OR_RETURN(std::vector<FrozenModel> frozen, FrozenOfAll(*this));
  if (given.clip().empty() && clip) given.set_clip(clip->folder);
  std::vector<Stage> users = decoders;
  if (prior) users.insert(users.begin(), *prior);
  Path run_folder;
  for (const Stage& stage : users) {
    if (!given.clip().empty()) break;
    EncoderConfig saved = stage.config.encoder();
    if (const auto known = std::ranges::find(stage.frozen, "CLIP", &FrozenModel::kind); known != stage.frozen.end())
      saved.set_clip(known->source());
    given.clear_clip();
    saved.MergeFrom(given);
    given = saved;
    run_folder = stage.folder / "../..";
  }
  if (given.clip().empty())
    return BadInput(
        "that needs a CLIP, and no checkpoint says which made its embeddings. Name it with encoder.clip=..., or give "
        "the embeddings as .npy files.");
  ASSIGN_OR_RETURN(std::shared_ptr<const FrozenClip> loaded, FrozenClip::Load(given, run_folder));
  LOG_IF(WARNING, frozen.empty()) << "no checkpoint records the weights of its CLIP, so nothing shows that "
                                  << given.clip() << " is the right one.";
  RETURN_IF_ERROR(MergeFrozen(loaded->identity(), "sampling has", "the checkpoint was trained with", frozen));
  return loaded;
}

}  // namespace dalle2
