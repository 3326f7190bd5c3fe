#include "dalle2/training/stretch.h"

#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "absl/strings/strip.h"
#include "dalle2/base/status.h"
#include "dalle2/checkpoint/checkpoint.h"
#include "dalle2/checkpoint/history.h"
#include "dalle2/config/differences.h"
#include "dalle2/config/fields.h"
#include "dalle2/training/branch.h"
#include "dalle2/training/phase.h"
#include "dalle2/training/run_folder.h"
#include "google/protobuf/util/field_mask_util.h"

namespace dalle2 {
namespace {

using google::protobuf::util::FieldMaskUtil;

// Any resume may change these keys with no amendment, and they decide the bits or the learning rate.
constexpr std::string_view kKeysOfJob =
    "train.bitwise,train.micro_batch_size,train.device,train.threads,train.precision,train.tf32,train.deterministic,"
    "train.kernels,parallel.bucket_mib,parallel.recompute,parallel.offload,stopping,validation,evaluate";

// The run and the step that the path names.
absl::StatusOr<std::pair<Path, int64_t>> ParseCheckpoint(const Path& given) {
  const auto normal = [](const Path& path) {
    return (std::filesystem::absolute(path).lexically_normal() / "").parent_path();
  };
  Path path = normal(given);
  if (path.parent_path().filename() != "checkpoints") {
    ASSIGN_OR_RETURN(const Path found, FindCheckpoint(given));
    path = normal(found);
  }
  const std::string name = path.filename();
  std::string_view number = name;
  int64_t step = 0;
  if (path.parent_path().filename() != "checkpoints" || !absl::ConsumePrefix(&number, "step_") ||
      !absl::SimpleAtoi(number, &step) || step < 0) {
    return BadInput(given.string(), " is not in a run's folder, which has the record. Give RUN/checkpoints/step_N.");
  }
  return std::pair(path.parent_path().parent_path(), step);
}

absl::Status CheckBegin(const Stretch& stretch) {
  const AuditRecord& record = stretch.record;
  if (record.checkpoints.contains(stretch.begin)) return absl::OkStatus();
  if (stretch.begin == 0 && (record.jobs.empty() || record.jobs.contains(0))) return absl::OkStatus();
  if (stretch.begin == 0) {
    return BadInput(stretch.run.string(), " has no record of a job before step ", record.jobs.begin()->first,
                    ". Give one of its checkpoints.");
  }
  return BadInput(stretch.run.string(), " has no checkpoint of step ", stretch.begin, ". It has kept the steps [",
                  absl::StrJoin(record.checkpoints, ", "), "], and step_0 stands for its start.");
}

absl::Status ChooseEnd(int64_t steps, Stretch& stretch) {
  const AuditRecord& record = stretch.record;
  const int64_t recorded = record.LastStep() - stretch.begin;
  if (recorded <= 0) {
    return BadInput("the run has recorded nothing after step ", stretch.begin,
                    ", so there is nothing to compare. Give an earlier checkpoint, or step_0 for the run's start.");
  }
  if (steps > recorded)
    return BadInput("the record ends at step ", record.LastStep(), ". Give --steps=", recorded, " or fewer.");
  stretch.end = stretch.begin + (steps > 0 ? steps : recorded);
  int64_t next = record.LastStep();
  if (const auto line = record.lines.upper_bound(stretch.begin); line != record.lines.end()) next = line->first;
  if (const auto digest = record.digests.upper_bound(stretch.begin); digest != record.digests.end())
    next = std::min(next, digest->first);
  if (const auto saved = record.checkpoints.upper_bound(stretch.begin); saved != record.checkpoints.end())
    next = std::min(next, *saved);
  if (next <= stretch.end) return absl::OkStatus();
  return BadInput("the run neither logged nor saved a step from ", stretch.begin + 1, " to ", stretch.end,
                  ", so there is nothing to compare. Give --steps=", next - stretch.begin, " or more.");
}

// Of the job that took the step after `step`. A run that came from a mirror lacks the events of earlier jobs, and then
// the next checkpoint tells.
Config ConfigOfJob(const Stretch& stretch, int64_t step, const Config& fallback) {
  const AuditRecord& record = stretch.record;
  if (const auto later = record.jobs.upper_bound(step); later != record.jobs.begin()) return std::prev(later)->second;
  const auto next = record.checkpoints.upper_bound(step);
  if (next == record.checkpoints.end()) return fallback;
  const absl::StatusOr<Manifest> manifest = ReadManifest(CheckpointHistory(stretch.run).Folder(*next));
  return manifest.ok() ? manifest->config() : fallback;
}

// The config of the step after `step`, for one process. `last` is the run's newest, which says where its files are now.
absl::StatusOr<Config> ConfigAfter(const Stretch& stretch, int64_t step, const Config& last,
                                   const std::vector<std::string>& overrides) {
  Config config = Phase{.step = step, .amendments = stretch.amendments}.ConfigFrom(last);
  const Config job = ConfigOfJob(stretch, step, config);
  if (!job.train().bitwise()) {
    return BadInput("the run took step ", step + 1, " without train.bitwise, so a replay cannot give the same bits.",
                    step > stretch.begin ? absl::StrCat(" Give --steps=", step - stretch.begin, " or fewer.") : "");
  }
  config.clear_parallel();
  google::protobuf::FieldMask keys;
  FieldMaskUtil::FromString(kKeysOfJob, &keys);
  FieldMaskUtil::MergeOptions replace;
  replace.set_replace_message_fields(true);
  FieldMaskUtil::MergeMessageTo(job, keys, replace, &config);
  RETURN_IF_ERROR(ApplyOverrides(overrides, config));
  RETURN_IF_ERROR(CheckBounds(config));
  RETURN_IF_ERROR(ResolveAndCheckConfig(config, std::nullopt, /*ranks=*/1, stretch.run));
  return config;
}

auto ProcessSettings(const Config& config) {
  const TrainConfig& train = config.train();
  return std::tuple(train.threads(), train.precision(), train.tf32(), train.kernels() == TrainConfig::plain);
}

absl::Status AddConfigs(const Config& last, const std::vector<std::string>& overrides, Stretch& stretch) {
  std::set<int64_t> amended;
  for (const Amendment& amendment : stretch.amendments) amended.insert(amendment.step());
  std::set<int64_t> starts = amended;
  for (const auto& [step, config] : stretch.record.jobs) starts.insert(step);
  ASSIGN_OR_RETURN(stretch.configs[stretch.begin], ConfigAfter(stretch, stretch.begin, last, overrides));
  for (const int64_t step : starts) {
    if (step <= stretch.begin || step >= stretch.end) continue;
    ASSIGN_OR_RETURN(const Config config, ConfigAfter(stretch, step, last, overrides));
    const Config& before = stretch.configs.rbegin()->second;
    if (ProcessSettings(config) != ProcessSettings(before)) {
      return BadInput("the run changed train.threads, precision, tf32 or kernels after step ", step,
                      ", and a process chooses them once. Give --steps=", step - stretch.begin,
                      ", and verify the rest from a later checkpoint.");
    }
    if (amended.contains(step) || !Differences(before, config).empty()) stretch.configs[step] = config;
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<Stretch> Stretch::Find(const Path& checkpoint, int64_t steps,
                                      const std::vector<std::string>& overrides) {
  Stretch stretch;
  const absl::StatusOr<std::pair<Path, int64_t>> named = ParseCheckpoint(checkpoint);
  RETURN_IF_ERROR(At("--checkpoint", named.status()));
  std::tie(stretch.run, stretch.begin) = *named;
  ASSIGN_OR_RETURN(const std::optional<Config> of_run, ConfigOfRun(stretch.run));
  if (!of_run) return BadInput("--checkpoint: ", stretch.run.string(), " holds no run. Give RUN/checkpoints/step_N.");
  if (Exists(stretch.run / "NULL_GPU"))
    return BadInput(stretch.run.string(), " was written on the null GPU, so there is nothing to compare.");
  ASSIGN_OR_RETURN(stretch.record, AuditRecord::Read(stretch.run));
  RETURN_IF_ERROR(At("--checkpoint", CheckBegin(stretch)));
  RETURN_IF_ERROR(ChooseEnd(steps, stretch));

  ASSIGN_OR_RETURN(const std::optional<Manifest> newest, NewestManifest(stretch.run));
  ASSIGN_OR_RETURN(stretch.amendments, ReadAmendments(stretch.run, newest));
  // As for `train --replay`, this names the very checkpoints that the run took its encoders and its weights from.
  ASSIGN_OR_RETURN(const std::optional<Config> inherited, InheritedConfig({.replay = stretch.run}));
  const Config last = inherited.value_or(*of_run);
  Config trial = last;
  RETURN_IF_ERROR(ApplyOverrides(overrides, trial));
  if (const std::vector<std::string> changes = LastingDifferences(last, trial); !changes.empty()) {
    return BadInput("verify repeats a run as it was, and the config differs (", absl::StrJoin(changes, "; "),
                    "). Override only keys that a resume may change, such as data.url.");
  }
  RETURN_IF_ERROR(AddConfigs(last, overrides, stretch));
  return stretch;
}

}  // namespace dalle2
