#include "dalle2/conversion/laion_recipe.h"

#include "dalle2/base/status.h"
#include "dalle2/config/fields.h"
#include "dalle2/families/registry.h"
#include "dalle2/recipes/load_config.h"

namespace dalle2 {
namespace {

// The data section is built anew from the keys that we keep, so that no URL or pipe: command of it can stay.
Json WithoutAuthorsSetup(Json training, bool is_prior) {
  for (const auto* key : {"tracker", "load", "evaluate"}) training.erase(key);
  Json data = is_prior ? Json::object() : Json{{"webdataset_base_url", ""}};
  for (const auto* key : {"batch_size", "preprocessing"}) {
    if (training["data"].contains(key)) data[key] = training["data"][key];
  }
  // Each stage resizes its crops straight to its own size.
  if (const Json::json_pointer crop("/preprocessing/RandomResizedCrop"); data.contains(crop) && data[crop].is_object())
    data[crop].erase("size");
  training["data"] = data;
  if (!training["train"].is_object()) return training;
  for (const auto* key :
       {"epochs", "epoch_samples", "validation_samples", "save_every_n_samples", "unet_training_mask", "device",
        "find_unused_parameters", "static_graph", "save_immediately", "save_all", "save_latest", "save_best",
        "best_validation_loss", "current_epoch", "num_samples_seen", "cond_scale"})
    training["train"].erase(key);
  return training;
}

absl::Status SetSampling(const LaionStage& stage, const std::string& model, Config& config,
                         std::vector<std::string>& notes) {
  if (stage.cond_scale != 1 && !MakeFamily(config)->Traits().can_be_guided) {
    notes.push_back(absl::StrCat("default_cond_scale has no effect on ", stage.name(),
                                 ", which was not trained both with and without a condition."));
  } else if (stage.cond_scale != 1) {
    RETURN_IF_ERROR(SetField(model + ".sampler.cond_scale", Json(stage.cond_scale).dump(), config));
  }
  if (stage.steps) RETURN_IF_ERROR(SetField(model + ".sampler.steps", absl::StrCat(*stage.steps), config));
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<std::vector<Recipe::Stage>> StagesOfSource(const LaionSource& source, Json training,
                                                          const std::string& clip, std::vector<std::string>& notes) {
  const std::string model = source.is_prior() ? "prior" : "decoder";
  if (!training.contains(model))
    return BadInput("it is not the training config of a ", model, ", which ", source.key, " needs.");
  ASSIGN_OR_RETURN(const Recipe whole,
                   RecipeFromJson(WithoutAuthorsSetup(std::move(training), source.is_prior()), notes));
  std::vector<Recipe::Stage> stages;
  for (const LaionStage& wanted : source.stages) {
    if (wanted.unet_number > whole.stage_size()) {
      return BadInput(source.key, ".unet_numbers has ", wanted.unet_number, ", and this config's U-Nets end at ",
                      whole.stage_size(), ". A U-Net has the same number in its file as in the cascade.");
    }
    Recipe::Stage& stage = stages.emplace_back();
    stage.set_name(wanted.name());
    Config& config = *stage.mutable_config();
    config = whole.stage(static_cast<int>(wanted.place())).config();
    config.mutable_data()->clear_url();
    config.clear_validation();
    RETURN_IF_ERROR(SetSampling(wanted, model, config, notes));
    if (clip.empty()) continue;
    if (const std::string& own = config.encoder().clip(); !own.empty() && own != clip) {
      notes.push_back(absl::StrCat(stage.name(), " was trained with the CLIP ", own,
                                   ", and the inference config's clip replaces that with ", clip, "."));
    }
    config.mutable_encoder()->set_clip(clip);
  }
  return stages;
}

absl::Status CheckSizesFollow(const Recipe& recipe) {
  for (int i = 1; i < recipe.stage_size(); ++i) {
    const Recipe::Stage& before = recipe.stage(i - 1);
    const int takes = MakeFamily(recipe.stage(i).config())->Traits().from_size;
    if (takes == 0 || takes == before.config().data().image_size()) continue;
    return BadInput(before.name(), " generates ", before.config().data().image_size(), " pixels, and ",
                    recipe.stage(i).name(), " enlarges ", takes, ". Give unet_sources that follow one another.");
  }
  return absl::OkStatus();
}

}  // namespace dalle2
