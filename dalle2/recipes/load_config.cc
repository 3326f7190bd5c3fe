#include "dalle2/recipes/load_config.h"

#include <set>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "absl/strings/strip.h"
#include "dalle2/base/logging.h"
#include "dalle2/base/status.h"
#include "dalle2/base/strings.h"
#include "dalle2/config/fields.h"
#include "dalle2/config/suggestions.h"
#include "dalle2/families/python_format.h"
#include "dalle2/families/registry.h"
#include "dalle2/recipes/built_in_files.h"
#include "dalle2/text/encoding.h"

namespace dalle2 {
namespace {

constexpr int64_t kLongestConfig = 16 << 20;

Recipe OneStage(const Config& config) {
  Recipe recipe;
  *recipe.add_stage()->mutable_config() = config;
  return recipe;
}

// A config that `convert export` wrote has the mathematics of the version that it requires.
absl::StatusOr<Recipe> FromExportedJson(const PythonFormat& format, Json json, std::vector<std::string>& notes) {
  const std::string requirement = json["requires"].is_string() ? json["requires"].get<std::string>() : "";
  const std::optional<Version> version = Version::Parse(requirement.substr(requirement.rfind('=') + 1));
  if (!version)
    return BadInput("requires must name a version, as in \"dalle2-pytorch==1.15.6\". Correct or remove it.");
  json.erase("requires");
  ASSIGN_OR_RETURN(Recipe recipe, format.ReadJson(json, notes));
  for (Recipe::Stage& stage : *recipe.mutable_stage())
    RETURN_IF_ERROR(format.AdaptTo(*version, *stage.mutable_config(), notes));
  return recipe;
}

absl::StatusOr<Recipe> FromJson(std::string_view text, std::vector<std::string>& notes) {
  ASSIGN_OR_RETURN(const Json json, ParseJson(text));
  return RecipeFromJson(json, notes);
}

absl::StatusOr<Recipe> FromText(std::string_view text, const Path& file) {
  // The two have no key in common, so the first tells which it is.
  std::string_view first;
  for (const std::string_view line : SplitLines(text)) {
    if (first.empty() && !line.starts_with('#')) first = line.substr(0, line.find_first_of(" \t:{<"));
  }
  if (Recipe::descriptor()->FindFieldByName(first) == nullptr) {
    Config config;
    RETURN_IF_ERROR(ParseText(text, file.string(), config));
    return OneStage(config);
  }
  Recipe recipe;
  RETURN_IF_ERROR(ParseText(text, file.string(), recipe));
  if (recipe.stage().empty()) return BadInput(file.string(), " is a recipe with no stage { ... }.");
  std::set<std::string> names = {"samples"};
  for (Recipe::Stage& stage : *recipe.mutable_stage()) {
    const bool plain =
        std::ranges::all_of(stage.name(), [](char c) { return absl::ascii_isalnum(c) || c == '-' || c == '_'; });
    if (stage.name().empty() || !plain || !names.insert(stage.name()).second) {
      return BadInput(
          file.string(), ": '", stage.name(),
          "' cannot name a stage. Each needs a name of its own, of letters, digits, - and _, other than samples.");
    }
    Config whole = recipe.all();
    whole.MergeFrom(stage.config());
    *stage.mutable_config() = whole;
  }
  recipe.clear_all();
  return recipe;
}

absl::Status Override(const std::vector<std::string>& overrides, Config& config) {
  const Config before = config;
  RETURN_IF_ERROR(ApplyOverrides(overrides, config));
  // Each of these pairs says one thing in two ways. The one that the command line gives wins.
  TrainConfig& train = *config.mutable_train();
  const TrainConfig& old = before.train();
  if (train.has_epochs() && train.epochs() != old.epochs() && train.steps() == old.steps()) train.clear_steps();
  if (train.has_batch_size_per_rank() && train.batch_size_per_rank() != old.batch_size_per_rank() &&
      train.global_batch_size() == old.global_batch_size())
    train.clear_global_batch_size();
  DataConfig& data = *config.mutable_data();
  if (data.has_url() && !before.data().has_url() && !before.data().sources().empty()) data.clear_sources();
  if (!data.sources().empty() && before.data().sources().empty() && data.url() == before.data().url()) data.clear_url();
  return absl::OkStatus();
}

bool Fits(std::string_view text, const Config& config) {
  const auto* field = Config::descriptor()->FindFieldByName(text.substr(0, text.find_first_of(".=")));
  if (field == nullptr) return true;
  const std::shared_ptr<const Family> family = MakeFamily(config);
  if (field->name() == "evaluate") return family->Traits().makes_images();
  const bool names_a_model = field->containing_oneof() != nullptr;
  return !names_a_model || family->name().empty() || family->name() == field->name();
}

bool NamesAnElement(std::string_view text) { return text.find('[') < text.find('='); }

absl::Status NoSuchStage(std::string_view name, const Recipe& recipe) {
  if (IsSingleConfig(recipe)) return BadInput("there is no stage ", name, ": the config is not a recipe.");
  return BadInput(
      "there is no stage ", name, ". The recipe has ",
      absl::StrJoin(recipe.stage(), ", ", [](std::string* out, const Recipe::Stage& stage) { *out += stage.name(); }),
      ".");
}

// The bare names of the built-in files in `folder`.
std::vector<std::string> BuiltInNames(const Path& folder) {
  std::vector<std::string> names;
  for (const auto& [path, text] : BuiltInFiles()) {
    if (Path(path).parent_path() == folder) names.push_back(Path(path).stem());
  }
  return names;
}

absl::Status NoSuchFile(const Path& file, const Path& built_in_folder) {
  const std::vector<std::string> names = BuiltInNames(built_in_folder);
  absl::Status status = ReadFile(file).status();
  const std::string name = file.stem();
  if (std::ranges::count(names, name) > 0)
    return BadInput(status.message(), " The built-in one of that name is ", name, ".");
  const bool looks_built_in =
      (!file.has_parent_path() && !file.has_extension()) || file.parent_path() == built_in_folder;
  if (!looks_built_in) return status;
  return BadInput(status.message(), DidYouMean(name, names), " These are built in: ", absl::StrJoin(names, ", "), ".");
}

// A file, or else one of the built-in files in `built_in_folder`, by its bare name or its path in the repository.
absl::StatusOr<std::string> ReadText(const Path& file, const Path& built_in_folder) {
  // A folder of that name, such as the run's own, does not hide a built-in file.
  if (!Exists(file) || IsFolder(file)) {
    const std::string with_extension = file.string() + ".textproto";
    for (const std::string& path : {file.string(), with_extension, (built_in_folder / with_extension).string()}) {
      if (BuiltInFiles().contains(path)) return std::string(BuiltInFiles().at(path));
    }
    return NoSuchFile(file, built_in_folder);
  }
  std::error_code error;
  if (const auto size = std::filesystem::file_size(file, error); !error && size > kLongestConfig)
    return BadInput(file.string(), " has over 16 MiB, and no config does.");
  ASSIGN_OR_RETURN(const std::string bytes, ReadFile(file));
  DecodedText decoded = DecodeText(bytes);
  if (absl::StrContains(decoded.text, '\0'))
    return BadInput(file.string(), " is not text. Give a config, saved as UTF-8.");
  LOG_IF(WARNING, decoded.errors > 0) << file.string() << " has bytes that are not UTF-8. Save it as UTF-8.";
  return std::move(decoded.text);
}

}  // namespace

absl::StatusOr<std::string> ReadConfigText(const Path& file) { return ReadText(file, "configs"); }

absl::StatusOr<std::string> ReadSiteText(const Path& file) { return ReadText(file, "configs/sites"); }

absl::Status OverrideStages(const std::vector<std::string>& overrides, Recipe& recipe) {
  std::vector<std::vector<std::string>> own(recipe.stage_size());
  for (std::string_view text : overrides) {
    std::string_view name;
    if (const size_t colon = text.find(':'); colon < text.find('=') && absl::StrContains(text, '=')) {
      name = text.substr(0, colon);
      text.remove_prefix(colon + 1);
      if (std::ranges::count(recipe.stage(), name, &Recipe::Stage::name) == 0) return NoSuchStage(name, recipe);
    }
    std::vector<const google::protobuf::Message*> named;
    bool used = false;
    for (int i = 0; i < recipe.stage_size(); ++i) {
      if (!name.empty() && name != recipe.stage(i).name()) continue;
      named.push_back(&recipe.stage(i).config());
      if (!Fits(text, recipe.stage(i).config())) continue;
      own[i].emplace_back(text);
      used = true;
    }
    const std::string_view key = text.substr(0, text.find('='));
    if (!used) {
      // The evaluate section has no counterpart in a model that generates no images.
      const std::string hint = key.starts_with("evaluate") ? "" : SuggestKey(key, named);
      return BadInput(key, " is for another kind of model than is there.", hint);
    }
    if (key != text) RETURN_IF_ERROR(CheckKey(key, named));
  }
  for (int i = 0; i < recipe.stage_size(); ++i) {
    const absl::Status status = Override(own[i], *recipe.mutable_stage(i)->mutable_config());
    // One stage may have an element of a list that another lacks.
    if (!status.ok() && recipe.stage_size() > 1 && std::ranges::any_of(own[i], NamesAnElement)) {
      return BadInput("stage ", recipe.stage(i).name(), ": ", status.message(),
                      " To override one stage only, write STAGE:key=value.");
    }
    RETURN_IF_ERROR(status);
  }
  return absl::OkStatus();
}

absl::StatusOr<Recipe> RecipeFromJson(const Json& json, std::vector<std::string>& notes) {
  for (const std::shared_ptr<const Family>& family : AllFamilies()) {
    if (!family->Python().RecognizesJson(json)) continue;
    return json.contains("requires") ? FromExportedJson(family->Python(), json, notes)
                                     : family->Python().ReadJson(json, notes);
  }
  return BadInput("it is not the JSON config of a Python trainer.");
}

absl::StatusOr<Recipe> LoadRecipe(const Path& file, const std::vector<std::string>& overrides,
                                  std::vector<std::string>& notes) {
  const std::string demo = absl::StrCat("configs/", kDemoName, ".textproto");
  const absl::StatusOr<std::string> text = file.empty() ? std::string(BuiltInFiles().at(demo)) : ReadConfigText(file);
  RETURN_IF_ERROR(At("--config", text.status()));
  const bool json =
      absl::StripLeadingAsciiWhitespace(*text).starts_with('{') || absl::EndsWithIgnoreCase(file.string(), ".json");
  absl::StatusOr<Recipe> recipe = json ? FromJson(*text, notes) : FromText(*text, file);
  RETURN_IF_ERROR(json ? At(file.string(), recipe.status()) : recipe.status());
  RETURN_IF_ERROR(OverrideStages(overrides, *recipe));
  return recipe;
}

absl::StatusOr<std::vector<Recipe::Stage>> StagesToRun(const Recipe& recipe, const std::string& name) {
  std::vector<Recipe::Stage> stages;
  for (Recipe::Stage stage : recipe.stage()) {
    if (name.empty() ? stage.skip() : stage.name() != name) continue;
    // A mirror has a folder for each stage, as the output has.
    if (const CheckpointConfig checkpoint = stage.config().checkpoint();
        checkpoint.has_mirror_url() && !stage.name().empty()) {
      stage.mutable_config()->mutable_checkpoint()->set_mirror_url(
          absl::StrCat(absl::StripSuffix(checkpoint.mirror_url(), "/"), "/", stage.name()));
    }
    stages.push_back(std::move(stage));
  }
  if (!stages.empty()) return stages;
  return name.empty() ? BadInput("every stage is skipped. Name one with --stage.") : NoSuchStage(name, recipe);
}

absl::StatusOr<Config> LoadOneConfig(const Path& file, const std::string& stage,
                                     const std::vector<std::string>& overrides) {
  std::vector<std::string> notes;
  ASSIGN_OR_RETURN(Recipe recipe, file.empty() ? OneStage({}) : LoadRecipe(file, {}, notes));
  RETURN_IF_ERROR(OverrideStages(overrides, recipe));
  for (const std::string& note : notes) LOG(WARNING) << note;
  ASSIGN_OR_RETURN(const std::vector<Recipe::Stage> stages, StagesToRun(recipe, stage));
  LOG_IF(INFO, stages.size() > 1) << "Using stage " << stages[0].name() << ". --stage names another.";
  RETURN_IF_ERROR(CheckBounds(stages[0].config()));
  return stages[0].config();
}

Path DefaultRunFolder(const Path& file) { return Path("runs") / (file.empty() ? Path(kDemoName) : file.stem()); }

}  // namespace dalle2
