#include "dalle2/conversion/model_recipe.h"

#include "dalle2/base/status.h"
#include "dalle2/config/fields.h"
#include "google/protobuf/field_mask.pb.h"
#include "google/protobuf/util/field_mask_util.h"

namespace dalle2 {
namespace {

google::protobuf::FieldMask KeptKeys() {
  google::protobuf::FieldMask kept;
  const auto* models = Config::descriptor()->FindOneofByName("model");
  for (int i = 0; i < models->field_count(); ++i) kept.add_paths(models->field(i)->name());
  for (const char* key : {"encoder.clip", "encoder.t5", "encoder.vae", "optimizer", "ema", "data.image_size",
                          "train.global_batch_size", "train.batch_size_per_rank", "train.steps", "train.epochs"})
    kept.add_paths(key);
  return kept;
}

}  // namespace

Recipe ModelRecipe(const std::vector<Config>& stages) {
  Recipe recipe;
  for (const Config& config : stages) {
    Recipe::Stage& stage = *recipe.add_stage();
    if (stages.size() > 1) stage.set_name(absl::StrCat("unet", recipe.stage_size()));
    *stage.mutable_config() = config;
    google::protobuf::util::FieldMaskUtil::TrimMessage(KeptKeys(), stage.mutable_config());
  }
  return recipe;
}

absl::StatusOr<Recipe> ParseModelRecipe(std::string_view text) {
  Recipe recipe;
  RETURN_IF_ERROR(ParseText(text, "its recipe", recipe));
  if (recipe.stage().empty()) return BadInput("its recipe has no stage. Give --config.");
  std::vector<Config> stages;
  for (const Recipe::Stage& stage : recipe.stage()) stages.push_back(stage.config());
  return ModelRecipe(stages);
}

}  // namespace dalle2
