#include "dalle2/training/branch.h"

#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "absl/strings/strip.h"
#include "dalle2/base/status.h"
#include "dalle2/checkpoint/amendments.h"
#include "dalle2/checkpoint/checkpoint.h"
#include "dalle2/checkpoint/history.h"
#include "dalle2/checkpoint/recipe_folder.h"
#include "dalle2/config/fields.h"
#include "dalle2/data/identity.h"
#include "dalle2/tracking/metrics_log.h"
#include "dalle2/tracking/run_events.h"
#include "dalle2/training/run_folder.h"

namespace dalle2 {
namespace {

namespace fs = std::filesystem;

// It is in a branch's folder until the checkpoint is whole there, so that a kill during the copy costs nothing.
constexpr std::string_view kUnfinishedName = ".branching";

// Without links or a final slash. The path need not exist.
Path Canonical(const Path& path) {
  std::error_code error;
  return (fs::weakly_canonical(fs::absolute(path, error), error) / "").parent_path();
}

// Empty for a checkpoint that was copied out of its run.
Path RunOf(const Path& checkpoint) {
  return checkpoint.parent_path().filename() == "checkpoints" ? checkpoint.parent_path().parent_path() : Path();
}

absl::StatusOr<Path> FindParent(const Path& from) {
  if (Exists(from / kRecipeName)) {
    return BadInput("--from: ", from.string(), " holds a recipe, and a branch is one run. Name a stage, as in ",
                    (from / "STAGE/checkpoints/step_N").string(), ".");
  }
  const absl::StatusOr<Path> checkpoint = FindCheckpoint(from);
  if (checkpoint.ok()) return Canonical(*checkpoint);
  const Path run = RunOf(Canonical(from));
  const std::vector<int64_t> kept = CheckpointHistory(run).Steps().value_or(std::vector<int64_t>());
  if (run.empty() || kept.empty()) return At("--from", checkpoint.status());
  return BadInput("--from: there is no ", from.string(), ". That run has kept the steps ",
                  absl::StrJoin(kept.rbegin(), kept.rend(), ", "), ".");
}

absl::StatusOr<Manifest> ReadParent(const Path& checkpoint) {
  absl::StatusOr<Manifest> manifest = ReadManifest(checkpoint);
  return manifest.ok() ? manifest : BadInput("--from: ", manifest.status().message(), " Give another checkpoint.");
}

Config Detached(const Config& of_run, const Path& run) {
  Config config = WithStagesAsPaths(of_run, run);
  if (config.checkpoint().has_mirror_url()) config.mutable_checkpoint()->clear_mirror_url();
  if (config.tracker().has_wandb()) {
    config.mutable_tracker()->mutable_wandb()->clear_id();
    config.mutable_tracker()->mutable_wandb()->clear_name();
  }
  return config;
}

// The run that train.init_from names may have saved more checkpoints since, so a replay names the one that was taken.
Config ForReplay(const Config& of_run, const RunOptions& options) {
  Config config = Detached(of_run, Canonical(options.replay));
  const std::string taken = TextOf(RunEvents(options.replay).Last("init"), "checkpoint");
  if (options.from.empty() && !taken.empty()) config.mutable_train()->set_init_from(taken);
  return config;
}

absl::Status CheckNothingIsShared(const Config& config, const Config& parent) {
  if (config.checkpoint().has_mirror_url() && config.checkpoint().mirror_url() == parent.checkpoint().mirror_url())
    return BadInput(
        "checkpoint.mirror_url is the other run's, whose checkpoints this one would replace. Give another.");
  if (config.tracker().wandb().has_id() && config.tracker().wandb().id() == parent.tracker().wandb().id())
    return BadInput("tracker.wandb.id is the other run's. Give another, or clear it with tracker.wandb.id=");
  return absl::OkStatus();
}

absl::Status CopyFile(const Path& from, const Path& to) {
  if (std::error_code error; !fs::copy_file(from, to, fs::copy_options::overwrite_existing, error))
    return FileError("copy", from, error.value());
  // The parent may have been made read-only.
  std::error_code ignored;
  fs::permissions(to, fs::perms::owner_write, fs::perm_options::add, ignored);
  ASSIGN_OR_RETURN(File file, File::OpenToAppend(to));
  return file.Sync();
}

absl::Status CopyGrids(const Path& parent, int64_t step, const Path& folder) {
  for (const std::string& name : ListFolder(parent / "samples").value_or(std::vector<std::string>())) {
    std::string_view number = name;
    int64_t grid_step = 0;
    if (!absl::ConsumePrefix(&number, "step_") || !name.ends_with(".png") ||
        !absl::SimpleAtoi(number.substr(0, number.find_first_not_of("0123456789")), &grid_step) || grid_step > step)
      continue;
    RETURN_IF_ERROR(MakeFolders(folder / "samples"));
    RETURN_IF_ERROR(CopyFile(parent / "samples" / name, folder / "samples" / name));
  }
  return absl::OkStatus();
}

// The metrics, events and grids up to `step`.
absl::Status CopyHistory(const Path& parent, int64_t step, const Path& folder) {
  if (Exists(parent / "metrics.jsonl")) {
    RETURN_IF_ERROR(CopyFile(parent / "metrics.jsonl", folder / "metrics.jsonl"));
    RETURN_IF_ERROR(MetricsLog::Open(folder / "metrics.jsonl", step).status());
  }
  std::string lines;
  const RunEvents events(parent);
  for (const nlohmann::json& event : events.all()) {
    // What the parent did once it had saved that step is not the branch's past.
    const std::string kind = TextOf(event, "event");
    const bool follows_the_save = kind == "start" || kind == "end" || kind == "amend" || kind == "withdraw";
    if (int64_t at = 0; absl::SimpleAtoi(TextOf(event, "step"), &at) && at <= (follows_the_save ? step - 1 : step))
      absl::StrAppend(&lines, event.dump(), "\n");
  }
  RETURN_IF_ERROR(WriteFileAtomically(folder / "events.jsonl", lines));
  return CopyGrids(parent, step, folder);
}

absl::Status CopyCheckpoint(const Path& checkpoint, Manifest manifest, const CheckpointHistory& history) {
  const Path parent = RunOf(checkpoint);
  *manifest.mutable_config() = Detached(manifest.config(), parent);
  for (Amendment& amendment : *manifest.mutable_amendments()) {
    *amendment.mutable_before() = Detached(amendment.before(), parent);
    *amendment.mutable_after() = Detached(amendment.after(), parent);
  }
  manifest.set_run_id(NewRunId());
  BranchPoint& point = *manifest.add_branch_points();
  point.set_checkpoint(checkpoint.string());
  point.set_step(manifest.step());
  RETURN_IF_ERROR(history.Begin());
  ASSIGN_OR_RETURN(const std::vector<std::string> names, ListFolder(checkpoint));
  for (const std::string& name : names) {
    if (name.ends_with(".safetensors")) RETURN_IF_ERROR(CopyFile(checkpoint / name, history.Draft() / name));
  }
  RETURN_IF_ERROR(WriteManifest(history.Draft(), manifest));
  ASSIGN_OR_RETURN(CheckpointReader reader, CheckpointReader::Open(history.Draft()));
  if (!absl::IsDataLoss(reader.Verify())) return absl::OkStatus();
  RETURN_IF_ERROR(RemoveTree(history.Draft()));
  return BadInput("--from: ", checkpoint.string(), " is damaged. Give another checkpoint.");
}

absl::Status CopyFromCheckpoint(const RunOptions& options, const Config& config) {
  ASSIGN_OR_RETURN(const Path checkpoint, FindParent(options.from));
  ASSIGN_OR_RETURN(const Manifest manifest, ReadParent(checkpoint));
  RETURN_IF_ERROR(CheckNothingIsShared(config, manifest.config()));
  LOG_IF(WARNING, manifest.config().checkpoint().has_mirror_url() && !config.checkpoint().has_mirror_url())
      << "the branch does not share its parent's mirror. Give it a checkpoint.mirror_url of its own.";
  const Path parent = RunOf(checkpoint);
  if (!parent.empty() && Exists(parent / "NULL_GPU"))
    RETURN_IF_ERROR(CopyFile(parent / "NULL_GPU", options.folder / "NULL_GPU"));
  const CheckpointHistory history(options.folder);
  RETURN_IF_ERROR(CopyCheckpoint(checkpoint, manifest, history));
  if (!parent.empty()) RETURN_IF_ERROR(CopyHistory(parent, manifest.step(), options.folder));
  const std::string text = absl::StrCat("Branched from ", checkpoint.string(), ".");
  LOG(INFO) << text;
  AddEvent(options.folder, "branch", manifest.step(), {{"text", text}});
  RETURN_IF_ERROR(history.Commit(manifest.step()));
  return RemoveTree(options.folder / kUnfinishedName);
}

absl::StatusOr<Amendments> AmendmentsOf(const Path& run) {
  ASSIGN_OR_RETURN(const std::optional<Manifest> newest, NewestManifest(run));
  return ReadAmendments(run, newest);
}

// Whether the folder has got past its creation.
absl::StatusOr<bool> HoldsRun(const Path& folder) {
  ASSIGN_OR_RETURN(const std::vector<int64_t> steps, CheckpointHistory(folder).Steps());
  if (steps.empty() && Exists(folder / kUnfinishedName)) return false;
  ASSIGN_OR_RETURN(const std::optional<Config> config, ConfigOfRun(folder));
  return config.has_value();
}

absl::Status CheckIsBranchOf(const Path& from, const Path& folder) {
  ASSIGN_OR_RETURN(const std::optional<Manifest> newest, NewestManifest(folder));
  if (newest && !newest->branch_points().empty()) {
    const Path checkpoint = newest->branch_points().rbegin()->checkpoint();
    // A run's folder, and its `best`, may stand for a later checkpoint by now.
    const Path typed = (fs::absolute(from).lexically_normal() / "").parent_path();
    const bool names_a_run = typed.filename() == "best" || typed.filename() == "checkpoints";
    const Path named = Canonical(names_a_run ? typed.parent_path() : typed);
    if (named == checkpoint || named == RunOf(checkpoint)) return absl::OkStatus();
  }
  return BadInput(folder.string(), " holds a run that did not branch from ", from.string(),
                  ". Give a new --output_dir for the branch, or leave out --from to go on with that run.");
}

// Returns whether the folder is yet to be filled.
absl::StatusOr<bool> CheckOrigin(const RunOptions& options) {
  if (options.from.empty() && options.replay.empty()) return false;
  if (!options.replay.empty() && Canonical(options.replay) == Canonical(options.folder))
    return BadInput("--replay names the --output_dir itself. Give a new folder to replay into.");
  ASSIGN_OR_RETURN(const bool holds_run, HoldsRun(options.folder));
  if (holds_run && !options.from.empty()) RETURN_IF_ERROR(CheckIsBranchOf(options.from, options.folder));
  if (holds_run && !options.replay.empty()) {
    ASSIGN_OR_RETURN(const Amendments wanted, AmendmentsOf(options.replay));
    ASSIGN_OR_RETURN(const Amendments own, AmendmentsOf(options.folder));
    if (!std::ranges::equal(wanted, own, {}, &Amendment::step, &Amendment::step)) {
      return BadInput(options.folder.string(), " holds a run with other amendments than ", options.replay.string(),
                      ". Give a new --output_dir to replay into.");
    }
  }
  return !holds_run;
}

}  // namespace

Config WithStagesAsPaths(Config config, const Path& run) {
  const auto resolved = [&](const std::string& name) { return ResolveStage(name, run).string(); };
  EncoderConfig& encoder = *config.mutable_encoder();
  if (encoder.clip().starts_with("stage:")) encoder.set_clip(resolved(encoder.clip()));
  if (encoder.vae().starts_with("stage:")) encoder.set_vae(resolved(encoder.vae()));
  if (const std::string base = config.train().init_from(); base.starts_with("stage:"))
    config.mutable_train()->set_init_from(resolved(base));
  if (const std::string clip = config.evaluate().clip_score().clip(); clip.starts_with("stage:"))
    config.mutable_evaluate()->mutable_clip_score()->set_clip(resolved(clip));
  return config;
}

absl::StatusOr<std::optional<Config>> InheritedConfig(const RunOptions& options) {
  if (!options.replay.empty()) {
    if (Exists(options.replay / kRecipeName)) {
      return BadInput("--replay: ", options.replay.string(), " holds a recipe. Name one of its stages, as in ",
                      (options.replay / "STAGE").string(), ".");
    }
    ASSIGN_OR_RETURN(const std::optional<Config> config, ConfigOfRun(options.replay));
    if (!config) return BadInput("--replay: ", options.replay.string(), " holds no run. Give a run's --output_dir.");
    return ForReplay(*config, options);
  }
  if (options.from.empty()) return std::nullopt;
  ASSIGN_OR_RETURN(const Path checkpoint, FindParent(options.from));
  ASSIGN_OR_RETURN(const Manifest manifest, ReadParent(checkpoint));
  Config config = Detached(manifest.config(), RunOf(checkpoint));
  // The checkpoint brings its rules along, for whichever sources the branch has.
  ClearSplitRules(*config.mutable_data());
  return config;
}

absl::Status CreateBranch(const RunOptions& options, const Config& config) {
  ASSIGN_OR_RETURN(const bool is_new, CheckOrigin(options));
  if (!is_new) return absl::OkStatus();
  if (!options.from.empty()) RETURN_IF_ERROR(WriteFileAtomically(options.folder / kUnfinishedName, ""));
  if (!options.replay.empty()) {
    ASSIGN_OR_RETURN(const std::optional<Config> replayed, ConfigOfRun(options.replay));
    RETURN_IF_ERROR(CheckNothingIsShared(config, replayed.value_or(Config())));
    ASSIGN_OR_RETURN(Amendments amendments, AmendmentsOf(options.replay));
    for (Amendment& amendment : amendments) {
      *amendment.mutable_before() = ForReplay(amendment.before(), options);
      *amendment.mutable_after() = ForReplay(amendment.after(), options);
    }
    RETURN_IF_ERROR(WriteAmendments(options.folder, amendments));
  }
  return options.from.empty() ? absl::OkStatus() : CopyFromCheckpoint(options, config);
}

bool MayAmend(const RunOptions& options, const std::optional<Manifest>& saved) {
  if (options.amend) return true;
  return !options.from.empty() && options.replay.empty() && saved && !saved->branch_points().empty() &&
         saved->branch_points().rbegin()->step() == saved->step();
}

absl::Status CheckConfigOfRun(Config& config, int ranks, const RunOptions& options) {
  ASSIGN_OR_RETURN(const bool is_new, CheckOrigin(options));
  if (is_new) {
    ASSIGN_OR_RETURN(const std::optional<Config> inherited, InheritedConfig(options));
    const bool is_replay = !options.replay.empty();
    RETURN_IF_ERROR(
        ResolveAndCheckConfig(config, inherited, ranks, is_replay ? options.replay : options.from, /*amend=*/true));
    const std::vector<std::string> changes = LastingDifferences(inherited.value_or(config), config);
    if (!is_replay || changes.empty()) return absl::OkStatus();
    return BadInput("--replay repeats a run as it was, and the config differs (", absl::StrJoin(changes, "; "),
                    "). Undo the change, or branch with --from alone.");
  }
  ASSIGN_OR_RETURN(const std::optional<Config> earlier, ConfigOfRun(options.folder));
  ASSIGN_OR_RETURN(const std::optional<Manifest> saved, NewestManifest(options.folder));
  return ResolveAndCheckConfig(config, earlier, ranks, options.folder, MayAmend(options, saved));
}

}  // namespace dalle2
