#include "dalle2/conversion/laion.h"

#include <map>
#include <set>

#include "absl/strings/match.h"
#include "dalle2/base/status.h"
#include "dalle2/checkpoint/recipe_folder.h"
#include "dalle2/config/fields.h"
#include "dalle2/conversion/laion_config.h"
#include "dalle2/conversion/laion_files.h"
#include "dalle2/conversion/laion_recipe.h"
#include "dalle2/conversion/write_run.h"
#include "dalle2/families/make_task.h"
#include "dalle2/families/registry.h"
#include "dalle2/recipes/load_config.h"
#include "dalle2/training/run_folder.h"

namespace dalle2 {
namespace {

// A source whose weights are on this machine.
struct OpenSource {
  LaionSource source;
  std::string name;  // For messages.
  TorchFile file;
};

bool IsLaionName(const Path& from) { return absl::EqualsIgnoreCase(from.string(), kLaionName); }

void LogNotes(std::string_view place, const std::vector<std::string>& notes) {
  for (const std::string& note : notes) LOG(WARNING) << place << ": " << note;
}

absl::StatusOr<LaionConfig> ReadInferenceConfig(const Path& from) {
  if (IsLaionName(from)) return LaionConfig::Published();
  ASSIGN_OR_RETURN(const std::string text, ReadConfigText(from));
  std::vector<std::string> notes;
  absl::StatusOr<LaionConfig> config = LaionConfig::Parse(text, notes);
  RETURN_IF_ERROR(At(from.string(), config.status()));
  LogNotes(from.string(), notes);
  return config;
}

// encoder.offline and encoder.cache_dir hold for these files as they do for CLIP.
absl::StatusOr<Hub> HubFor(std::vector<std::string> overrides) {
  std::erase_if(overrides, [](const std::string& text) { return !text.starts_with("encoder."); });
  Config config;
  RETURN_IF_ERROR(ApplyOverrides(overrides, config));
  Hub hub = Hub::FromEnvironment(CurrentEnvironment());
  hub.offline = hub.offline || config.encoder().offline();
  if (config.encoder().has_cache_dir()) hub.cache = config.encoder().cache_dir();
  return hub;
}

// Null if the file holds none.
absl::StatusOr<Json> StoredConfig(const TorchFile& file) {
  std::vector<std::string> about_authors_setup;  // All of that is left out here.
  for (const std::shared_ptr<const Family>& family : AllFamilies()) {
    absl::StatusOr<Json> json = family->Python().StoredConfig(file, about_authors_setup);
    if (!json.ok() || !json->is_null()) return json;
  }
  return Json();
}

absl::StatusOr<Json> FetchJson(const LaionFile& file, LaionFiles& files) {
  ASSIGN_OR_RETURN(const Path path, files.Fetch(file));
  ASSIGN_OR_RETURN(const std::string text, ReadConfigText(path));
  return ParseJson(text);
}

// As in dalle2-laion, a config inside the file comes before load_config_from.
absl::StatusOr<std::vector<Recipe::Stage>> StagesOf(const OpenSource& open, const std::string& clip,
                                                    LaionFiles& files) {
  const LaionSource& source = open.source;
  absl::StatusOr<Json> training = StoredConfig(open.file);
  std::string place = open.name;
  if (training.ok() && !training->is_null()) {
    LOG_IF(INFO, source.config) << files.NameOf(*source.config) << " is not read, since " << open.name
                                << " holds its config.";
  } else if (source.config) {
    training = FetchJson(*source.config, files);
    place = files.NameOf(*source.config);
  } else if (training.ok()) {
    return BadInput(open.name, " holds no config. Give the one that it was trained with in ", source.key,
                    ".load_config_from.");
  }
  RETURN_IF_ERROR(At(place, training.status()));
  std::vector<std::string> notes;
  absl::StatusOr<std::vector<Recipe::Stage>> stages = StagesOfSource(source, *std::move(training), clip, notes);
  RETURN_IF_ERROR(At(place, stages.status()));
  LogNotes(place, notes);
  return stages;
}

// The prior first, and then the U-Nets by their numbers, whatever the order of their sources.
absl::StatusOr<Recipe> AssembleRecipe(const std::vector<OpenSource>& sources, const std::string& clip,
                                      LaionFiles& files) {
  std::map<int64_t, Recipe::Stage> by_number;
  for (const OpenSource& open : sources) {
    ASSIGN_OR_RETURN(const std::vector<Recipe::Stage> stages, StagesOf(open, clip, files));
    for (size_t i = 0; i < stages.size(); ++i) by_number[open.source.stages[i].unet_number] = stages[i];
  }
  Recipe recipe;
  for (const auto& [number, stage] : by_number) *recipe.add_stage() = stage;
  return recipe;
}

// dalle2-laion runs all files with one installed version. So the version that the stamps agree on is likely that of
// the files with no stamp.
std::optional<Version> SharedStamp(const std::vector<OpenSource>& sources) {
  std::set<std::string> stamps;
  for (const OpenSource& open : sources) stamps.insert(StampOf(open.file.root()));
  stamps.erase("");
  return stamps.size() == 1 ? Version::Parse(*stamps.begin()) : std::nullopt;
}

bool HasStamp(const OpenSource& open) { return !StampOf(open.file.root()).empty(); }

absl::StatusOr<std::vector<HeldStage>> HeldStages(const OpenSource& open, const Recipe& recipe) {
  std::vector<HeldStage> held;
  for (const LaionStage& wanted : open.source.stages) {
    const auto stage = std::ranges::find(recipe.stage(), wanted.name(), &Recipe::Stage::name);
    const PythonFormat& format = MakeFamily(stage->config())->Python();
    if (format.CountNetworks(open.file) == 0 || !format.HoldsStage(open.file, wanted.place()))
      return BadInput(open.name, " has no weights for ", wanted.name(), ". Check ", open.source.key, ".");
    held.push_back({static_cast<int>(stage - recipe.stage().begin()), wanted.place()});
  }
  return held;
}

// Each source gives its own stages of the recipe the mathematics of its version.
absl::StatusOr<ImportedRuns> ReadSources(const std::vector<OpenSource>& sources, Recipe recipe,
                                         const ImportOptions& options) {
  LOG_IF(WARNING, options.saved_by && std::ranges::all_of(sources, HasStamp))
      << "--saved_by has no effect: each file names its version.";
  ImportedRuns all;
  for (const OpenSource& open : sources) {
    const ImportOptions own = {.from = open.name,
                               .out = options.out,
                               .saved_by = HasStamp(open) ? std::nullopt : options.saved_by,
                               .presumed = SharedStamp(sources)};
    ASSIGN_OR_RETURN(const std::vector<HeldStage> held, HeldStages(open, recipe));
    ASSIGN_OR_RETURN(ImportedRuns runs, ReadHeldStages(open.file, recipe, held, own));
    std::ranges::move(runs.stages, std::back_inserter(all.stages));
    recipe = runs.recipe.value_or(recipe);
  }
  all.recipe = std::move(recipe);
  return all;
}

}  // namespace

bool NamesLaionConfig(const Path& from) {
  return IsLaionName(from) || absl::EndsWithIgnoreCase(from.string(), ".json");
}

absl::Status ImportLaion(const ImportOptions& options, const std::string& build) {
  // These mistakes show before gigabytes are downloaded.
  ASSIGN_OR_RETURN(const LaionConfig config, ReadInferenceConfig(options.from));
  if (!options.config.empty())
    return BadInput(options.from.string(), " names the configs of its models. Leave --config out.");
  if (Exists(options.out / kRecipeName) || Exists(options.out / kResolvedConfigName))
    return BadInput(options.out.string(), " already holds a run. Give another --out.");
  ASSIGN_OR_RETURN(const Hub hub, HubFor(options.overrides));

  LaionFiles files(hub);
  std::vector<OpenSource> sources;
  for (const LaionSource& source : config.sources) {
    const absl::StatusOr<Path> path = files.Fetch(source.model);
    absl::StatusOr<TorchFile> file = path.ok() ? TorchFile::Open(*path) : path.status();
    RETURN_IF_ERROR(At(source.model.key, file.status()));
    sources.push_back({source, files.NameOf(source.model), *std::move(file)});
  }

  ASSIGN_OR_RETURN(Recipe recipe, AssembleRecipe(sources, config.clip, files));
  RETURN_IF_ERROR(OverrideStages(options.overrides, recipe));
  for (const Recipe::Stage& stage : recipe.stage())
    RETURN_IF_ERROR(At("stage " + stage.name(), MakeTask(stage.config(), at::kCPU).status()));
  RETURN_IF_ERROR(CheckSizesFollow(recipe));
  ASSIGN_OR_RETURN(const ImportedRuns runs, ReadSources(sources, std::move(recipe), options));
  RETURN_IF_ERROR(WriteRuns(runs, options.out, build));
  LOG(INFO) << "The recipe is in " << options.out.string()
            << ". It leaves out the data, the length, the metrics and the trackers of the runs that made these files. "
               "To fine-tune a stage, give data.url and train.steps.";
  return absl::OkStatus();
}

}  // namespace dalle2
