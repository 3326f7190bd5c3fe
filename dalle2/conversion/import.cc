#include "dalle2/conversion/import.h"

#include "absl/strings/match.h"
#include "dalle2/base/status.h"
#include "dalle2/compat/unet_weights.h"
#include "dalle2/config/fields.h"
#include "dalle2/conversion/model_recipe.h"
#include "dalle2/conversion/saved_by.h"
#include "dalle2/conversion/write_run.h"
#include "dalle2/families/make_task.h"
#include "dalle2/families/registry.h"
#include "dalle2/recipes/load_config.h"

namespace dalle2 {
namespace {

// A file from someone else must not decide which commands a later `train` runs.
void LeaveOutCommands(Recipe& recipe, std::vector<std::string>& notes) {
  bool found = false;
  RewriteUrls(recipe, [&](std::string_view url) {
    const bool is_command = absl::StrContainsIgnoreCase(url, "pipe:");
    found = found || is_command;
    return std::string(is_command ? "" : url);
  });
  if (found) notes.emplace_back("its config reads data through a pipe: command, which is left out. Give data.url.");
}

absl::StatusOr<Recipe> StoredRecipe(const TorchFile& file, std::vector<std::string>& notes) {
  if (const std::string& exported = file.root()["recipe"].text; exported.starts_with("stage {"))
    return ParseModelRecipe(exported);
  for (const std::shared_ptr<const Family>& family : AllFamilies()) {
    const absl::StatusOr<Json> json = family->Python().StoredConfig(file, notes);
    if (json.ok() && json->is_null()) continue;
    absl::StatusOr<Recipe> recipe = json.ok() ? family->Python().ReadJson(*json, notes) : json.status();
    if (!recipe.ok())
      return BadInput("the config that it holds cannot be used: ", recipe.status().message(), " Or give --config.");
    LeaveOutCommands(*recipe, notes);
    return recipe;
  }
  return BadInput("it holds no config, so convert import needs --config. Give the one that it was trained with.");
}

// The training scripts name the checkpoint that they go on from. Here that is --from.
absl::StatusOr<Recipe> UsersRecipe(const Path& config, const std::optional<Version>& version,
                                   std::vector<std::string>& notes) {
  const absl::StatusOr<std::string> text = ReadConfigText(config);
  absl::StatusOr<Json> json = text.ok() ? ParseJson(*text) : text.status();
  if (!json.ok() || !json->is_object()) return LoadRecipe(config, {}, notes);
  json->erase("load");
  if (json->contains("tracker") && json->at("tracker").is_object()) json->at("tracker").erase("load");
  for (const std::shared_ptr<const Family>& family : AllFamilies()) {
    if (version && family->Python().RecognizesJson(*json)) family->Python().AddOldDefaults(*version, *json);
  }
  absl::StatusOr<Recipe> recipe = RecipeFromJson(*json, notes);
  RETURN_IF_ERROR(At(config.string(), recipe.status()));
  return recipe;
}

// The user's config with the defaults of that version. Its notes have been logged before.
absl::StatusOr<Recipe> UsersRecipeAsOf(const Version& version, const Path& config,
                                       const std::vector<std::string>& overrides) {
  std::vector<std::string> notes;
  ASSIGN_OR_RETURN(Recipe recipe, UsersRecipe(config, version, notes));
  RETURN_IF_ERROR(OverrideStages(overrides, recipe));
  return recipe;
}

absl::StatusOr<Recipe> RecipeFor(const TorchFile& file, const ImportOptions& options) {
  std::vector<std::string> notes;
  absl::StatusOr<Recipe> recipe =
      options.config.empty() ? StoredRecipe(file, notes) : UsersRecipe(options.config, std::nullopt, notes);
  RETURN_IF_ERROR(options.config.empty() ? At(options.from.string(), recipe.status()) : recipe.status());
  LOG_IF(INFO, options.config.empty()) << "Using the config that " << options.from.string() << " holds.";
  for (const std::string& note : notes) LOG(WARNING) << note;
  RETURN_IF_ERROR(OverrideStages(options.overrides, *recipe));
  for (const Recipe::Stage& stage : recipe->stage()) RETURN_IF_ERROR(MakeTask(stage.config(), at::kCPU).status());
  return recipe;
}

std::vector<HeldStage> HeldStages(const TorchFile& file, const Recipe& recipe) {
  // A single config is tried on any file, so that the error says what does not fit.
  const bool single = IsSingleConfig(recipe);
  std::vector<HeldStage> held;
  std::optional<int64_t> previous;
  for (int index = 0; index < recipe.stage_size(); ++index) {
    const PythonFormat& format = MakeFamily(recipe.stage(index).config())->Python();
    if (!format.traits().imports_with_config || (!single && format.CountNetworks(file) == 0)) continue;
    const int64_t place = previous ? *previous + 1 : format.FirstPlace(recipe.stage(index).config());
    previous = place;
    if (single || format.HoldsStage(file, place)) {
      held.push_back({index, place});
    } else {
      LOG(WARNING) << "the file has no weights for stage " << recipe.stage(index).name() << ".";
    }
  }
  return held;
}

absl::StatusOr<ModelLayout> LayOutToImport(const Config& config) {
  if (!MakeFamily(config)->Inputs().repa) return LayOut(config);
  return BadInput(
      "the config has a repa section, and no file of another trainer holds its head. Import without it, and then "
      "fine-tune with it, with train.init_from and train.init_partial=true.");
}

// Makes a run of each held stage, with the mathematics of `version`.
absl::StatusOr<ImportedRuns> ReadAs(const Version& version, const TorchFile& file, Recipe recipe,
                                    const std::vector<HeldStage>& held, const Path& out) {
  ImportedRuns runs;
  for (const auto& [index, place] : held) {
    Config& config = *recipe.mutable_stage(index)->mutable_config();
    const PythonFormat& format = MakeFamily(config)->Python();
    std::vector<std::string> notes;
    RETURN_IF_ERROR(format.AdaptTo(version, config, notes));
    ASSIGN_OR_RETURN(const ModelLayout layout, LayOutToImport(config));
    ASSIGN_OR_RETURN(Imported imported, format.ImportWithConfig({file, layout, place, version}));
    imported.notes.insert(imported.notes.begin(), notes.begin(), notes.end());
    runs.stages.push_back({.folder = IsSingleConfig(recipe) ? out : out / recipe.stage(index).name(),
                           .config = layout.config,
                           .imported = std::move(imported),
                           .given = config});
  }
  if (!IsSingleConfig(recipe)) runs.recipe = recipe;
  return runs;
}

absl::StatusOr<ImportedRuns> ReadAsItsVersion(const TorchFile& file, const Recipe& recipe,
                                              const std::vector<HeldStage>& held, const ImportOptions& options) {
  const Versions versions = MakeFamily(recipe.stage(held[0].index).config())->Python().versions();
  const auto read_as = [&](const Version& version) -> absl::StatusOr<ImportedRuns> {
    ASSIGN_OR_RETURN(const Recipe own,
                     options.config.empty() ? recipe : UsersRecipeAsOf(version, options.config, options.overrides));
    return ReadAs(version, file, own, held, options.out);
  };
  return ReadAsSaved(versions, {StampOf(file.root()), options.saved_by, options.presumed}, read_as);
}

absl::StatusOr<ImportedRuns> ReadWithRecipe(const TorchFile& file, const Recipe& recipe, const ImportOptions& options) {
  const std::vector<HeldStage> held = HeldStages(file, recipe);
  const int64_t unets = CountUnets(file);
  if (held.empty())
    return BadInput("--config has no ", unets > 0 ? "decoder" : "prior",
                    " for it. A CLIP needs no import: encoder.clip reads it as it is.");
  LOG_IF(WARNING, unets > std::ssize(held))
      << options.from.string() << " holds " << unets << " U-Nets, and the config has only " << held.size()
      << ", from number " << held[0].place + 1 << " on.";
  return ReadAsItsVersion(file, recipe, held, options);
}

const PythonFormat* FormatWithOwnConfig(const ImportRequest& request) {
  for (const std::shared_ptr<const Family>& family : AllFamilies()) {
    if (family->Python().RecognizesWeights(request)) return &family->Python();
  }
  return nullptr;
}

// Logs the notes, and names the file in an error.
absl::StatusOr<ImportedRuns> Checked(absl::StatusOr<ImportedRuns> runs, const Path& from) {
  RETURN_IF_ERROR(At(from.string(), runs.status()));
  for (const ImportedStage& stage : runs->stages) {
    for (const std::string& note : stage.imported.notes) LOG(WARNING) << from.string() << ": " << note;
  }
  // Reading every tensor once now means that a damaged file leaves nothing behind.
  for (const ImportedStage& stage : runs->stages) {
    for (const auto& [name, read] : stage.imported.in_file) RETURN_IF_ERROR(At(from.string(), read().status()));
  }
  return runs;
}

}  // namespace

absl::StatusOr<ImportedRuns> ReadRuns(const absl::StatusOr<TorchFile>& file, const ImportOptions& options) {
  const ImportRequest request = {options.from, file,           options.config,  options.overrides,
                                 options.out,  LayOutToImport, options.saved_by};
  if (file.ok()) {
    for (const std::string& note : file->notes()) LOG(WARNING) << options.from.string() << ": " << note;
  }
  absl::StatusOr<ImportedRuns> runs;
  if (const PythonFormat* format = FormatWithOwnConfig(request)) {
    runs = format->Import(request);
  } else {
    RETURN_IF_ERROR(file.status());
    ASSIGN_OR_RETURN(const Recipe recipe, RecipeFor(*file, options));
    runs = ReadWithRecipe(*file, recipe, options);
  }
  return Checked(std::move(runs), options.from);
}

absl::StatusOr<ImportedRuns> ReadHeldStages(const TorchFile& file, const Recipe& recipe,
                                            const std::vector<HeldStage>& held, const ImportOptions& options) {
  return Checked(ReadAsItsVersion(file, recipe, held, options), options.from);
}

absl::StatusOr<Recipe> RecipeAsOf(const Version& version, const Path& config,
                                  const std::vector<std::string>& overrides) {
  ASSIGN_OR_RETURN(Recipe recipe, UsersRecipeAsOf(version, config, overrides));
  std::vector<std::string> notes;
  bool adapted = false;
  for (Recipe::Stage& stage : *recipe.mutable_stage()) {
    const PythonFormat& format = MakeFamily(stage.config())->Python();
    if (format.versions().starts.empty()) continue;
    RETURN_IF_ERROR(CheckKnown(format.versions(), version));
    RETURN_IF_ERROR(format.AdaptTo(version, *stage.mutable_config(), notes));
    adapted = true;
  }
  for (const std::string& note : notes) LOG(WARNING) << note;
  if (!adapted) return BadInput("this kind of model is the same in all versions. Leave the flag out.");
  return recipe;
}

absl::Status ImportWeights(const ImportOptions& options, const std::string& build) {
  const absl::StatusOr<TorchFile> file = TorchFile::Open(options.from);
  ASSIGN_OR_RETURN(const ImportedRuns runs, ReadRuns(file, options));
  return WriteRuns(runs, options.out, build);
}

}  // namespace dalle2
