#include "dalle2/recipes/recipe_run.h"

#include "absl/strings/strip.h"
#include "dalle2/base/status.h"
#include "dalle2/checkpoint/recipe_folder.h"
#include "dalle2/config/fields.h"
#include "dalle2/evaluation/metric_networks.h"
#include "dalle2/families/make_task.h"
#include "dalle2/sampling/generate.h"
#include "dalle2/sampling/image_output.h"
#include "dalle2/training/branch.h"
#include "dalle2/training/run_folder.h"

namespace dalle2 {
namespace {

// The ranks take these once, when they meet.
auto JobSettings(const Config& config) {
  const TrainConfig& train = config.train();
  return std::tuple(train.device(), train.threads(), train.precision(), train.tf32(), train.deterministic(),
                    train.kernels(), config.data().threads(), config.parallel().timeout_s(),
                    config.parallel().require_efa());
}

absl::Status InStage(const Recipe::Stage& stage, const absl::Status& status) {
  return stage.name().empty() || IsReportedElsewhere(status) ? status : At("stage " + stage.name(), status);
}

absl::Status CheckReferences(const Recipe& recipe, const Recipe::Stage& stage) {
  const auto own = std::ranges::find(recipe.stage(), stage.name(), &Recipe::Stage::name);
  const Config& config = stage.config();
  std::vector<std::string> names = EncoderNames(EncodersInUse(*MakeFamily(config)));
  names.insert(names.end(), {config.train().init_from(), config.evaluate().clip_score().clip()});
  for (std::string_view name : names) {
    if (stage.name().empty() || !absl::ConsumePrefix(&name, "stage:")) continue;
    if (std::ranges::find(recipe.stage().begin(), own, name, &Recipe::Stage::name) == own)
      return BadInput("stage:", name, " is not a stage that comes before this one.");
  }
  return absl::OkStatus();
}

// The first of `stages` that has a checkpoint which was trained with the stage `name` as a frozen encoder, or "".
template <typename Stages>
absl::StatusOr<std::string> UserOfStage(const std::string& name, const Stages& stages, const Path& folder) {
  for (const Recipe::Stage& stage : stages) {
    ASSIGN_OR_RETURN(const std::optional<Manifest> saved, NewestManifest(folder / stage.name()));
    if (saved && std::ranges::count(saved->frozen(), "stage:" + name, &FrozenModel::source) > 0) return stage.name();
  }
  return "";
}

// More steps of an encoder would leave the stages that were trained with it unusable. Returns why it may take none.
absl::StatusOr<std::string> WhyFrozen(const std::string& name, const Recipe& recipe,
                                      const std::vector<Recipe::Stage>& stages, const Path& folder) {
  ASSIGN_OR_RETURN(const std::string running, UserOfStage(name, stages, folder));
  if (!running.empty()) {
    ASSIGN_OR_RETURN(const std::optional<Manifest> own, NewestManifest(folder / name));
    return absl::StrCat(
        "stage ", running,
        " was trained with this stage's weights, and more steps would change them. Keep its length with ", name,
        ":train.steps=", own ? absl::StrCat(own->step()) : "N", ", or move ", (folder / running).string(),
        " away to train that anew.");
  }
  ASSIGN_OR_RETURN(const std::string other, UserOfStage(name, recipe.stage(), folder));
  LOG_IF(WARNING, !other.empty())
      << "stage " << other
      << " was trained with this stage's weights, and cannot be used if this one takes more steps.";
  return "";
}

// The same for a single run, whose folder may be that of a recipe's stage.
absl::StatusOr<std::string> WhyFolderIsFrozen(const Path& run) {
  const Path stage = (std::filesystem::absolute(run).lexically_normal() / "").parent_path();
  const Path folder = stage.parent_path();
  Recipe recipe;
  if (!ParseText(ReadFile(folder / kRecipeName).value_or(""), kRecipeName, recipe).ok()) return "";
  ASSIGN_OR_RETURN(const std::string user, UserOfStage(stage.filename(), recipe.stage(), folder));
  if (user.empty()) return "";
  return absl::StrCat("stage ", user, " of the recipe in ", folder.string(),
                      " was trained with this stage's weights, and more steps would change them. To train it further, "
                      "branch it with --from into a new --output_dir.");
}

}  // namespace

absl::Status CheckStages(const Recipe& recipe, const std::vector<Recipe::Stage>& stages) {
  for (const Recipe::Stage& stage : stages) {
    RETURN_IF_ERROR(InStage(stage, MakeTask(stage.config(), at::kCPU).status()));
    RETURN_IF_ERROR(InStage(stage, CheckReferences(recipe, stage)));
    if (JobSettings(stage.config()) == JobSettings(stages[0].config())) continue;
    return BadInput(
        "stages ", stages[0].name(), " and ", stage.name(),
        " differ in device, precision, tf32, deterministic, kernels, threads, timeout or EFA, which are the job's. "
        "Make them agree, or run each with --stage.");
  }
  return absl::OkStatus();
}

absl::StatusOr<Ending> TrainStages(const Recipe& recipe, const std::vector<Recipe::Stage>& stages, const Job& job,
                                   const RunOptions& options) {
  RETURN_IF_ERROR(OnRankZero(*job.group, [&]() -> absl::Status {
    if (stages[0].name().empty()) {
      return Exists(options.folder / kRecipeName)
                 ? BadInput(options.folder.string(),
                            " holds a recipe, and the config is a single run. Give another --output_dir.")
                 : absl::OkStatus();
    }
    // The last stage's mistake shows before the first has run, and before the folder's recipe is replaced.
    for (const Recipe::Stage& stage : stages) {
      ASSIGN_OR_RETURN(Task task, MakeTask(stage.config(), at::kCPU));
      const Path folder = options.folder / stage.name();
      const RunOptions own = {.folder = folder, .amend = options.amend};
      RETURN_IF_ERROR(InStage(stage, CheckConfigOfRun(task.config, job.group->size(), own)));
      RETURN_IF_ERROR(InStage(stage, FetchMetricNetworks(stage.config(), folder).status()));
    }
    return WriteRecipe(options.folder, recipe);
  }));
  for (const Recipe::Stage& stage : stages) {
    RunOptions own = options;
    if (!stage.name().empty()) own.folder /= stage.name();
    LOG_IF(INFO, !stage.name().empty()) << "Stage " << stage.name() << ".";
    const auto why_frozen = [&]() -> absl::StatusOr<std::string> {
      if (!stage.name().empty()) return WhyFrozen(stage.name(), recipe, stages, options.folder);
      return options.has_own_config ? WhyFolderIsFrozen(options.folder) : "";
    };
    ASSIGN_OR_RETURN(own.why_frozen, FromRankZero(*job.group, why_frozen));
    ASSIGN_OR_RETURN(Task task, MakeTask(stage.config(), job.device));
    const absl::StatusOr<Ending> ending = Train(std::move(task), job, own);
    RETURN_IF_ERROR(InStage(stage, ending.status()));
    if (*ending != Ending::kDone) return *ending;
  }
  return Ending::kDone;
}

absl::Status SampleRecipePrompts(const Recipe& recipe, const Job& job, const Path& folder) {
  if (recipe.prompts().empty()) return absl::OkStatus();
  const GenerationRequest request = {.prompts = {recipe.prompts().begin(), recipe.prompts().end()}};
  ASSIGN_OR_RETURN(Cascade cascade, Cascade::Open(folder));
  if (cascade.decoders.empty())
    return BadInput("the recipe has prompts, and no decoder that could generate their images. Its stages are trained.");
  ASSIGN_OR_RETURN(const GenerationInputs inputs, GenerationInputs::Read(request, cascade));
  ASSIGN_OR_RETURN(ImageOutput each, ImageOutput::Open(folder / "samples/prompts", request));
  ASSIGN_OR_RETURN(ImageOutput grid, ImageOutput::Open(folder / "samples/prompts.png", request));
  RETURN_IF_ERROR(Generate(cascade, request, inputs, job, [&](int64_t first, const at::Tensor& pictures) {
    RETURN_IF_ERROR(each.Add(first, pictures));
    return grid.Add(first, pictures);
  }));
  RETURN_IF_ERROR(grid.Finish());
  LOG(INFO) << "Drew the recipe's prompts into " << (folder / "samples/prompts.png").string() << ".";
  return absl::OkStatus();
}

}  // namespace dalle2
