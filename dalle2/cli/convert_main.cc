#include <iostream>
#include <set>

#include "absl/strings/match.h"
#include "dalle2/base/exit_status.h"
#include "dalle2/base/status.h"
#include "dalle2/base/strings.h"
#include "dalle2/cli/command.h"
#include "dalle2/config/fields.h"
#include "dalle2/conversion/export.h"
#include "dalle2/conversion/export_pipeline.h"
#include "dalle2/data/tar/packing.h"
#include "dalle2/distributed/job.h"
#include "dalle2/evaluation/metric_networks.h"
#include "dalle2/families/make_task.h"
#include "dalle2/recipes/load_config.h"
#include "gflags/gflags.h"

DEFINE_string(from, "",
              "import: a Python checkpoint, a VAE, a PixArt pipeline's folder, a dalle2-laion .json, or "
              "laion/DALLE2-PyTorch. None is executed.");
DEFINE_string(config, "", "A JSON config, one of ours, or the .yaml of a VQGAN.");
DEFINE_string(saved_by, "",
              "import, config: the version of the Python trainer, such as 1.1.0, for a file that does not name it.");
DEFINE_string(stage, "", "shards, fetch: the stage of a recipe.");
DEFINE_string(checkpoint, "",
              "export: a run's folder or one checkpoints/step_N. For a cascade, A,B,... or its recipe's.");
DEFINE_string(out, "",
              "import: a new run's folder. export: a .safetensors, which gets Python's config beside it, or for DALL-E "
              "1 a .pt. With --format, and for shards, a new folder.");
DEFINE_string(format, "", "export: diffusers, for a folder that DiffusionPipeline.from_pretrained loads.");
DEFINE_bool(no_ema, false, "export: the live weights instead of their moving average.");
DEFINE_bool(with_clip, false, "export: add the frozen CLIP, for a Python model that has one.");
DEFINE_bool(force, false, "export: also a model that Python cannot load, or with which it computes something else.");
DEFINE_int32(shard_size, 10000, "shards: samples in each, at most 10000.");
DEFINE_int32(resize, 0, "shards: shrink each image's shorter side to this many pixels, and store it as JPEG.");
#include "dalle2/conversion/import.h"
#include "dalle2/conversion/laion.h"
#include "dalle2/data/collection.h"
#include "dalle2/data/identity.h"
#include "dalle2/data/shard_files.h"
#include "dalle2/encoders/encoders.h"
#include "dalle2/encoders/frozen_dinov2.h"
#include "dalle2/encoders/frozen_vae.h"
#include "dalle2/families/registry.h"
#include "dalle2/training/run_folder.h"

namespace dalle2 {
namespace {

using Strings = std::vector<std::string>;

constexpr std::string_view kHelp =
    R"(Moves weights and configs between the Python trainers and dalle2, packs shards, and downloads frozen models.

Usage:    dalle2 convert import --from=FILE [--config=FILE] [--saved_by=VERSION] --out=DIR [key=value ...]
          dalle2 convert export --checkpoint=DIR --out=FILE.safetensors [--no_ema] [--with_clip] [--force]
          dalle2 convert export --checkpoint=DIR --format=diffusers --out=DIR [--no_ema]
          dalle2 convert config --config=FILE.json [--saved_by=VERSION] [key=value ...]
          dalle2 convert shards --out=DIR [--resize=N] [--config=FILE] data.url=URL
          dalle2 convert fetch [--config=FILE] [encoder.clip=NAME] [encoder.t5=NAME] [evaluate.fid={} ...]
Example:  dalle2 convert import --from=latest.pth --config=decoder.json --out=runs/a
          dalle2 convert import --from=laion/DALLE2-PyTorch --out=runs/laion
)";

absl::Status CheckFlags(std::string_view action, const Strings& needed, const Strings& optional = {}) {
  for (const std::string flag : {"from", "config", "saved_by", "stage", "checkpoint", "out", "no_ema", "with_clip",
                                 "force", "format", "shard_size", "resize"}) {
    const bool is_needed = std::ranges::count(needed, flag) > 0;
    if (is_needed == FlagIsSet(flag.c_str()) || std::ranges::count(optional, flag) > 0) continue;
    return BadInput("convert ", action, is_needed ? " needs --" : " takes no --", flag, ". See --help.");
  }
  return absl::OkStatus();
}

absl::StatusOr<Recipe> UsersRecipe(const Strings& overrides) {
  Strings notes;
  ASSIGN_OR_RETURN(Recipe recipe, LoadRecipe(FLAGS_config, overrides, notes));
  for (const std::string& note : notes) LOG(WARNING) << note;
  for (const Recipe::Stage& stage : recipe.stage()) RETURN_IF_ERROR(MakeTask(stage.config(), at::kCPU).status());
  return recipe;
}

absl::StatusOr<std::optional<Version>> SavedBy() {
  const std::optional<Version> version = Version::Parse(FLAGS_saved_by);
  if (version || !FlagIsSet("saved_by")) return version;
  return BadInput("--saved_by must be a version of three numbers, such as 1.1.0.");
}

absl::Status PrintConfig(const Strings& overrides) {
  RETURN_IF_ERROR(CheckFlags("config", {"config"}, {"saved_by"}));
  ASSIGN_OR_RETURN(const std::optional<Version> saved_by, SavedBy());
  ASSIGN_OR_RETURN(Recipe recipe, UsersRecipe(overrides));
  if (saved_by) {
    const absl::StatusOr<Recipe> old = RecipeAsOf(*saved_by, FLAGS_config, overrides);
    RETURN_IF_ERROR(At("--saved_by", old.status()));
    recipe = *old;
  }
  std::cout << (IsSingleConfig(recipe) ? PrintText(recipe.stage(0).config()) : PrintText(recipe));
  return absl::OkStatus();
}

absl::Status Import(const Strings& overrides) {
  RETURN_IF_ERROR(CheckFlags("import", {"from", "out"}, {"config", "saved_by"}));
  ASSIGN_OR_RETURN(const std::optional<Version> saved_by, SavedBy());
  const ImportOptions options = {FLAGS_from, FLAGS_config, overrides, FLAGS_out, saved_by};
  if (NamesLaionConfig(options.from)) return ImportLaion(options, BuildIdentity());
  return ImportWeights(options, BuildIdentity());
}

absl::Status Export(const Strings& rest) {
  RETURN_IF_ERROR(CheckFlags("export", {"checkpoint", "out"}, {"no_ema", "with_clip", "force", "format"}));
  if (!rest.empty()) return BadInput("convert export takes only flags, not '", rest[0], "'.");
  if (FlagIsSet("format")) {
    if (FLAGS_format != "diffusers") return BadInput("--format must be diffusers, or be left out.");
    RETURN_IF_ERROR(CheckFlags("export --format=diffusers", {"checkpoint", "out", "format"}, {"no_ema"}));
    return ExportPipeline(FLAGS_checkpoint, FLAGS_out, !FLAGS_no_ema);
  }
  return ExportWeights(FLAGS_checkpoint, FLAGS_out, {!FLAGS_no_ema, FLAGS_with_clip, FLAGS_force});
}

absl::Status Shards(const Strings& overrides) {
  RETURN_IF_ERROR(CheckFlags("shards", {"out"}, {"config", "stage", "shard_size", "resize"}));
  if (FLAGS_shard_size < 1 || FLAGS_shard_size > 10000 || FLAGS_resize < 0)
    return BadInput("--shard_size must be from 1 to 10000, and --resize at least 1.");
  std::error_code error;
  const bool is_taken =
      Exists(FLAGS_out) && !std::filesystem::is_empty(FLAGS_out, error) && !Exists(Path(FLAGS_out) / kUnfinishedName);
  if (absl::StrContains(FLAGS_out, "://") || is_taken) return BadInput("--out must be a new or empty local folder.");
  ASSIGN_OR_RETURN(const Config given, LoadOneConfig(FLAGS_config, FLAGS_stage, overrides));
  Config config;
  *config.mutable_data() = given.data();
  config.mutable_train()->set_device(TrainConfig::cpu);
  ASSIGN_OR_RETURN(const Job job, JoinJob(World(), config));
  const SampleSpec spec = {.image_embed_dim = SampleSpec::kAsStored, .captions = true, .metadata = true};
  ASSIGN_OR_RETURN(const Collection collection, Collection::Open(config.data(), spec));
  for (const DataConfig::Source& source : SourcesOf(config.data())) {
    if (LocationOf(source).starts_with((std::filesystem::absolute(FLAGS_out) / "").lexically_normal().string()))
      return BadInput("--out holds the data that is to be packed. Give another folder.");
  }
  RETURN_IF_ERROR(collection.Check());
  ASSIGN_OR_RETURN(const RunFolderLock lock, RunFolderLock::Take(FLAGS_out, "--out"));
  ASSIGN_OR_RETURN(const int64_t samples,
                   PackShards(collection, {FLAGS_out, FLAGS_shard_size, FLAGS_resize, job.data_threads}));
  RETURN_IF_ERROR(RemoveTree(Path(FLAGS_out) / ".lock"));
  if (const std::string skipped = collection.context->skipped.Summary(); !skipped.empty())
    LOG(WARNING) << "Skipped " << skipped << ".";
  if (samples == 0)
    return BadInput("data.url has no usable sample",
                    collection.context->filter.empty() ? "." : " that passes data.filter.");
  LOG(INFO) << "Packed " << WithCommas(samples) << " samples into " << FLAGS_out << ".";
  return absl::OkStatus();
}

absl::Status Fetch(const Strings& overrides) {
  RETURN_IF_ERROR(CheckFlags("fetch", {}, {"config", "stage"}));
  std::vector<Recipe::Stage> stages(1);
  if (FLAGS_config.empty()) {
    ASSIGN_OR_RETURN(*stages[0].mutable_config(), LoadOneConfig("", FLAGS_stage, overrides));
  } else {
    ASSIGN_OR_RETURN(const Recipe recipe, UsersRecipe(overrides));
    ASSIGN_OR_RETURN(stages, StagesToRun(recipe, FLAGS_stage));
  }
  std::set<Path> places;
  for (Recipe::Stage& stage : stages) {
    EncoderConfig& encoder = *stage.mutable_config()->mutable_encoder();
    encoder.clear_offline();  // That is for the compute nodes.
    ASSIGN_OR_RETURN(std::vector<Path> found, FetchMetricNetworks(stage.config(), ""));
    if (!encoder.clip().empty()) {
      ASSIGN_OR_RETURN(found.emplace_back(), FrozenClip::Fetch(encoder, ""));
    }
    if (!encoder.t5().empty()) {
      ASSIGN_OR_RETURN(found.emplace_back(), FrozenT5::Fetch(encoder));
    }
    if (!encoder.vae().empty()) {
      ASSIGN_OR_RETURN(const std::optional<Path> folder, FrozenVae::Fetch(encoder.vae(), encoder));
      if (folder) found.push_back(*folder);
    }
    if (encoder.has_dinov2() || MakeFamily(stage.config())->Inputs().repa) {
      ASSIGN_OR_RETURN(found.emplace_back(), FrozenDinov2::Fetch("encoder.dinov2", encoder.dinov2(), encoder));
    }
    std::ranges::copy_if(found, std::inserter(places, places.end()), Exists);  // Not a stage that is yet to run.
  }
  if (places.empty())
    return BadInput("there is nothing to fetch. Name a CLIP, a T5, a VAE or a metric, as in encoder.clip=ViT-L/14.");
  for (const Path& place : places) std::cout << place.string() << "\n";
  return absl::OkStatus();
}

absl::StatusOr<int> RunConvert(const Strings& words) {
  const std::map<std::string, absl::Status (*)(const Strings&)> actions = {
      {"import", Import}, {"export", Export}, {"config", PrintConfig}, {"shards", Shards}, {"fetch", Fetch}};
  const auto action = words.empty() ? actions.end() : actions.find(words[0]);
  if (action == actions.end())
    return BadInput("convert needs import, export, config, shards or fetch first. See --help.");
  RETURN_IF_ERROR(action->second({words.begin() + 1, words.end()}));
  return kExitDone;
}

}  // namespace
}  // namespace dalle2

int main(int argc, char** argv) {
  dalle2::RunCommand({"convert", dalle2::kHelp, __FILE__, dalle2::RunConvert}, argc, argv);
}
