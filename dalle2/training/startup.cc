#include "dalle2/training/startup.h"

#include "absl/strings/str_join.h"
#include "dalle2/base/status.h"
#include "dalle2/base/strings.h"
#include "dalle2/config/fields.h"
#include "dalle2/data/identity.h"
#include "dalle2/training/evaluator.h"

namespace dalle2 {
namespace {

absl::Status ClaimOnRankZero(const Job& job, const Path& folder, Config& config, Claim& claim) {
  const int ranks = job.group->size();
  ASSIGN_OR_RETURN(claim.lock, RunFolderLock::Take(folder));
  ASSIGN_OR_RETURN(const std::optional<Config> earlier, ConfigOfRun(folder));
  if (job.on_null_gpu && config.checkpoint().has_mirror_url()) {
    return BadInput(
        "the null GPU's checkpoints are meaningless, and must not reach a mirror. Leave out checkpoint.mirror_url.");
  }
  RETURN_IF_ERROR(KeepNullGpuApart(folder, earlier.has_value(), job.on_null_gpu));
  if (config.checkpoint().has_mirror_url()) {
    Config trial = config;
    if (earlier) RETURN_IF_ERROR(ResolveAndCheckConfig(trial, earlier, ranks, folder));
    ASSIGN_OR_RETURN(claim.mirror, Mirror::Open(config, folder));
    RETURN_IF_ERROR(At("checkpoint.mirror_url", claim.mirror->Restore([&](const Manifest& manifest) {
      return ResolveAndCheckConfig(config, manifest.config(), ranks, /*folder=*/"it");
    })));
  }
  RETURN_IF_ERROR(CheckCheckpointsAreThere(folder));
  return ResolveAndCheckConfig(config, earlier, ranks, folder);
}

absl::Status IdentifyData(const Path& folder, bool amend, const Dataset& data, AgreedData& agreed) {
  RETURN_IF_ERROR(data.Check());
  ASSIGN_OR_RETURN(const std::optional<Manifest> saved, NewestManifest(folder));
  if (saved) agreed.identity = saved->data();
  ASSIGN_OR_RETURN(const std::vector<std::string> changes, data.Identify(agreed.identity));
  if (!changes.empty())
    agreed.amendment = absl::StrCat("data.url has changed since step ", saved->step(), ": ", JoinChanges(changes), ".");
  if (!amend && !changes.empty()) {
    return BadInput(
        agreed.amendment,
        " Restore the data, or start a new run in another --output_dir with train.init_from. If it still has the "
        "same shards or image names, --amend goes on with their new contents.");
  }
  if (!amend || !changes.empty()) return absl::OkStatus();
  // Other stored embeddings may have made other samples usable, so the shards are counted again.
  agreed.identity.Clear();
  return data.Identify(agreed.identity).status();
}

}  // namespace

absl::Status ClaimFolder(const Job& job, const Path& folder, Config& config, Claim& claim) {
  Communicator& group = *job.group;
  const auto claim_and_resolve = [&]() -> absl::StatusOr<std::string> {
    RETURN_IF_ERROR(ClaimOnRankZero(job, folder, config, claim));
    return config.SerializeAsString();
  };
  ASSIGN_OR_RETURN(const std::string bytes, FromRankZero(group, claim_and_resolve));
  Config rank0_config;
  CHECK(rank0_config.ParseFromString(bytes));
  absl::Status status = ResolveAndCheckConfig(config, rank0_config, group.size(), folder);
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

absl::StatusOr<AgreedData> AgreeOnData(Communicator& group, const Path& folder, bool amend, Dataset& data) {
  AgreedData agreed;
  RETURN_IF_ERROR(LongWorkOnRankZero(group, [&] { return IdentifyData(folder, amend, data, agreed); }));
  CHECK(agreed.identity.ParseFromString(Broadcast(group, agreed.identity.SerializeAsString())));
  data.UseIdentity(agreed.identity);
  return agreed;
}

absl::StatusOr<Plan> MakePlan(Communicator& group, const Config& config, const Dataset& data) {
  if (!NeedsSampleCount(config.train())) return Plan(config, 0);
  ASSIGN_OR_RETURN(const Dataset::Count count, CountTogether(group, data, Split::kTrain, INT64_MAX));
  LOG(INFO) << "An epoch has " << (count.estimated ? "about " : "") << WithCommas(count.samples) << " samples.";
  return Plan(config, count.samples);
}

}  // namespace dalle2
