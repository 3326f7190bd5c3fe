#include "dalle2/recipes/recipe_of_run.h"

#include "dalle2/base/status.h"
#include "dalle2/checkpoint/history.h"
#include "dalle2/checkpoint/recipe_folder.h"
#include "dalle2/config/resolved.h"
#include "dalle2/recipes/load_config.h"
#include "dalle2/training/branch.h"
#include "dalle2/training/run_folder.h"

namespace dalle2 {
namespace {

bool HasOrigin(const RunOptions& options) { return !options.from.empty() || !options.replay.empty(); }

// A checkpoint's config has the derived defaults written out, and the file of its run tells which they are. Without
// that file they stay, which changes nothing in this run.
void RemoveDerivedValues(const RunOptions& options, Config& config) {
  const Path parent = options.from.empty() ? options.replay : FindCheckpoint(options.from).value_or("") / "../..";
  const Path file = parent / kResolvedConfigName;
  RemoveDerived(ReadFile(file).value_or(""), file.string(), config).IgnoreError();
}

// A stage that has begun has the last word on its config. The recipe's file may have overrides that were meant for
// another stage, or lack an amendment that was made in the stage's own folder.
absl::StatusOr<Recipe> LoadOwnRecipe(const Path& folder, const std::vector<std::string>& overrides,
                                     std::vector<std::string>& notes) {
  ASSIGN_OR_RETURN(Recipe recipe, LoadRecipe(folder / kRecipeName, {}, notes));
  for (Recipe::Stage& stage : *recipe.mutable_stage()) {
    const Path file = folder / stage.name() / kResolvedConfigName;
    if (!Exists(file)) continue;
    ASSIGN_OR_RETURN(const Recipe own, LoadRecipe(file, {}, notes));
    // The stage's file names its own folder in the mirror, and the recipe's names the one above.
    const CheckpointConfig shared = stage.config().checkpoint();
    *stage.mutable_config() = own.stage(0).config();
    CheckpointConfig& checkpoint = *stage.mutable_config()->mutable_checkpoint();
    checkpoint.clear_mirror_url();
    if (shared.has_mirror_url()) checkpoint.set_mirror_url(shared.mirror_url());
  }
  RETURN_IF_ERROR(OverrideStages(overrides, recipe));
  return recipe;
}

// A stage's resolved config may be given for a run outside the recipe, which has no stages beside it.
void NameStagesByPath(const Path& file, const Path& folder, Config& config) {
  const Path stage = std::filesystem::absolute(file).lexically_normal().parent_path();
  const Path beside_run = (folder / "..").lexically_normal() / kRecipeName;
  if (Exists(stage.parent_path() / kRecipeName) && !Exists(beside_run)) config = WithStagesAsPaths(config, stage);
}

absl::StatusOr<Recipe> Load(const Path& file, const RunOptions& options, const std::vector<std::string>& overrides,
                            std::vector<std::string>& notes) {
  const Path& folder = options.folder;
  if (!file.empty() || folder.empty()) return LoadRecipe(file, overrides, notes);
  if (Exists(folder / kRecipeName)) return LoadOwnRecipe(folder, overrides, notes);
  // If the folder cannot be read, claiming it will say why.
  std::optional<Config> config = ConfigOfRun(folder).value_or(std::nullopt);
  // This file also has the keys that may change on any resume, as the last job had them.
  if (Exists(folder / kResolvedConfigName) && (config || !HasOrigin(options)))
    return LoadRecipe(folder / kResolvedConfigName, overrides, notes);
  if (!config) {
    ASSIGN_OR_RETURN(config, InheritedConfig(options));
    if (config) RemoveDerivedValues(options, *config);
  }
  if (!config && options.amend)
    return BadInput("--amend: ", folder.string(), " holds no run. Give the --output_dir of the run to amend.");
  if (!config) {
    notes.push_back(absl::StrCat(folder.string(), " holds no run and there is no --config, so this is the demo."));
    return LoadRecipe("", overrides, notes);
  }
  Recipe recipe;
  *recipe.add_stage()->mutable_config() = *config;
  RETURN_IF_ERROR(OverrideStages(overrides, recipe));
  return recipe;
}

}  // namespace

absl::StatusOr<Recipe> LoadRecipeOfRun(const Path& file, const RunOptions& options,
                                       const std::vector<std::string>& overrides, std::vector<std::string>& notes) {
  const std::string_view flag = options.from.empty() ? "--replay" : "--from";
  if (HasOrigin(options) && options.folder.empty()) return BadInput(flag, " needs a new folder. Give --output_dir.");
  ASSIGN_OR_RETURN(Recipe recipe, Load(file, options, overrides, notes));
  if (HasOrigin(options) && !IsSingleConfig(recipe)) {
    return BadInput(flag, " makes a single run, and ", file.empty() ? "--output_dir holds" : "--config is",
                    " a recipe. Give a new --output_dir and no --config: the run has its config.");
  }
  if (file.filename() == kResolvedConfigName && IsSingleConfig(recipe))
    NameStagesByPath(file, options.folder.empty() ? DefaultRunFolder(file) : options.folder,
                     *recipe.mutable_stage(0)->mutable_config());
  if (options.amend && !HasOrigin(options) && !options.folder.empty() && !Exists(options.folder))
    notes.push_back(
        absl::StrCat(options.folder.string(), " does not exist yet, so --amend has no run to amend there."));
  return recipe;
}

}  // namespace dalle2
