#include "dalle2/training/startup.h"

#include "absl/strings/str_join.h"
#include "dalle2/base/status.h"
#include "dalle2/base/strings.h"
#include "dalle2/config/fields.h"
#include "dalle2/training/branch.h"
#include "dalle2/training/data_changes.h"
#include "dalle2/training/evaluator.h"
#include "dalle2/training/init_from.h"

namespace dalle2 {
namespace {

// The mirror must hold this run. It may be from before an amendment, or from after one.
absl::Status RestoreFromMirror(const RunOptions& options, int ranks, const Config& config, Claim& claim) {
  ASSIGN_OR_RETURN(const std::optional<Manifest> own, NewestManifest(options.folder));
  ASSIGN_OR_RETURN(claim.mirror, Mirror::Open(config, options.folder));
  return At("checkpoint.mirror_url", claim.mirror->Restore([&](const Manifest& mirrored) {
    const bool may_differ = own && own->has_run_id() ? own->run_id() == mirrored.run_id() : options.amend;
    Config trial = config;
    return ResolveAndCheckConfig(trial, mirrored.config(), ranks, /*folder=*/"it", may_differ);
  }));
}

absl::Status ClaimOnRankZero(const Job& job, const RunOptions& options, Config& config, Claim& claim) {
  const Path& folder = options.folder;
  const int ranks = job.group->size();
  ASSIGN_OR_RETURN(claim.lock, RunFolderLock::Take(folder));
  if (job.on_null_gpu && config.checkpoint().has_mirror_url()) {
    return BadInput(
        "the null GPU's checkpoints are meaningless, and must not reach a mirror. Leave out checkpoint.mirror_url.");
  }
  if (!options.from.empty() || !options.replay.empty()) {
    RETURN_IF_ERROR(CheckConfigOfRun(config, ranks, options));
    RETURN_IF_ERROR(CreateBranch(options, config));
  }
  ASSIGN_OR_RETURN(const std::optional<Config> earlier, ConfigOfRun(folder));
  RETURN_IF_ERROR(KeepNullGpuApart(folder, earlier.has_value(), job.on_null_gpu));
  if (config.checkpoint().has_mirror_url()) {
    Config trial = config;
    if (earlier) RETURN_IF_ERROR(CheckConfigOfRun(trial, ranks, options));
    RETURN_IF_ERROR(RestoreFromMirror(options, ranks, config, claim));
  }
  RETURN_IF_ERROR(CheckCheckpointsAreThere(folder));
  return CheckConfigOfRun(config, ranks, options);
}

}  // namespace

absl::Status ClaimFolder(const Job& job, const RunOptions& options, Config& config, Claim& claim) {
  Communicator& group = *job.group;
  // Copying a checkpoint may take longer than a collective may wait.
  RETURN_IF_ERROR(LongWorkOnRankZero(group, [&] { return ClaimOnRankZero(job, options, config, claim); }));
  const std::string bytes = Broadcast(group, config.SerializeAsString());
  Config rank0_config;
  CHECK(rank0_config.ParseFromString(bytes));
  absl::Status status = ResolveAndCheckConfig(config, rank0_config, group.size(), options.folder);
  if (!status.ok()) {
    status =
        BadInput("its config differs from rank 0's (", absl::StrJoin(LastingDifferences(rank0_config, config), "; "),
                 "). Start all ranks with one command.");
  }
  // All ranks must save and evaluate at the same steps, so all use rank 0's config. Only `data` stays their own, since
  // its paths may differ between nodes.
  *rank0_config.mutable_data() = config.data();
  config = rank0_config;
  return AllReduceStatus(group, status);
}

absl::StatusOr<TrainingData> BeginPhase(const Config& last_config, Communicator& group, const RunOptions& options,
                                        Task& task, Phase& phase) {
  std::optional<Manifest> saved;
  RETURN_IF_ERROR(OnRankZero(group, [&]() -> absl::Status {
    ASSIGN_OR_RETURN(saved, NewestManifest(options.folder));
    if (!saved) LogChangesFromBase(last_config, options.folder);
    ASSIGN_OR_RETURN(phase, ReadPhase(options.folder, saved, last_config));
    return absl::OkStatus();
  }));
  phase.Broadcast(group);
  task.config = phase.ConfigFrom(last_config);
  // An earlier phase may have another batch size, which these ranks must also be able to share.
  RETURN_IF_ERROR(
      AllReduceStatus(group, ResolveAndCheckConfig(task.config, std::nullopt, group.size(), options.folder)));
  // An imported run has not been started on any ranks yet.
  if (saved && !saved->config().train().has_global_batch_size())
    saved->mutable_config()->mutable_train()->set_global_batch_size(task.config.train().global_batch_size());
  return OpenDataOfPhase(task, group, options, saved, phase);
}

absl::StatusOr<Plan> MakePlan(Communicator& group, const Config& config, const Phase& phase, const Dataset& data) {
  const int64_t sample_offset = phase.SampleOffset(config.train().global_batch_size());
  if (!NeedsSampleCount(config.train())) return Plan(config, 0, sample_offset);
  ASSIGN_OR_RETURN(const Dataset::Count count, CountTogether(group, data, Split::kTrain, INT64_MAX));
  LOG(INFO) << "An epoch has " << (count.estimated ? "about " : "") << WithCommas(count.samples) << " samples.";
  return Plan(config, count.samples, sample_offset);
}

}  // namespace dalle2
