#include "dalle2/training/data_changes.h"

#include <numeric>

#include "dalle2/base/status.h"
#include "dalle2/base/strings.h"
#include "dalle2/checkpoint/checkpoint.h"
#include "dalle2/checkpoint/history.h"
#include "dalle2/config/differences.h"
#include "dalle2/data/collection.h"
#include "dalle2/data/identity.h"
#include "dalle2/data/loader/lane.h"
#include "dalle2/training/branch.h"
#include "dalle2/training/split_rules.h"

namespace dalle2 {
namespace {

using Strings = std::vector<std::string>;

// Augmentation and the weights of a mix leave each source's order as it is. The other keys say which samples it has, or
// how they are shuffled.
bool ChangesOrder(DataConfig before, DataConfig now) {
  for (DataConfig* config : {&before, &now}) {
    config->clear_sources();
    config->clear_fit();
    config->clear_random_crop();
    config->clear_flip();
    config->mutable_captions()->clear_lines();
    config->mutable_captions()->clear_shuffle_tags();
    config->mutable_captions()->clear_tag_drop_prob();
  }
  return !std::ranges::all_of(Differences(before, now), &Difference::may_change);
}

// For each of the config's sources, the index that it had in the checkpoint, or -1 if it is new. A source is known by
// its location. One whose URL has changed is known by its place in the list.
std::vector<int> MatchSources(const DataIdentity& saved, const std::vector<DataConfig::Source>& sources) {
  std::vector<int> matches(sources.size(), -1);
  const auto is_free = [&](int index) {
    return index < saved.sources_size() && std::ranges::count(matches, index) == 0;
  };
  for (size_t i = 0; i < sources.size(); ++i) {
    for (int j = 0; j < saved.sources_size() && matches[i] < 0; ++j) {
      if (is_free(j) && saved.sources(j).location() == LocationOf(sources[i])) matches[i] = j;
    }
  }
  for (int i = 0; i < std::ssize(sources); ++i) {
    if (matches[i] < 0 && is_free(i)) matches[i] = i;
  }
  return matches;
}

// What the checkpoint knows of each of the config's sources. One that needs a new order has no order_batch.
absl::StatusOr<DataIdentity> CarryOver(const Manifest& saved, const DataConfig& config) {
  DataIdentity earlier = saved.data();
  // Older checkpoints, and imported ones, have no identity.
  while (earlier.sources_size() < std::ssize(SourcesOf(saved.config().data()))) earlier.add_sources();
  const std::vector<DataConfig::Source> sources = SourcesOf(config);
  const std::vector<int> matches = MatchSources(earlier, sources);
  DataIdentity identity;
  for (int i = 0; i < std::ssize(sources); ++i) {
    DataIdentity::Source& source = *identity.add_sources();
    if (matches[i] < 0) continue;
    source = earlier.sources(matches[i]);
    if (!source.has_order_batch()) source.set_order_batch(saved.config().train().global_batch_size());
    if (matches[i] != i || ChangesOrder(saved.config().data(), config)) source.clear_order_batch();
    // The sources share the memory of the shuffle, so each lane's window changes with their number.
    if (std::ssize(sources) != earlier.sources_size()) source.set_edited(true);
    const DataConfig::SplitRule& given = sources[i].split_rule();
    if (given.ByteSizeLong() == 0) continue;
    if (source.has_split_rule() && !Differences(source.split_rule(), given).empty()) {
      return BadInput("data.split_rule is not the rule that the run began with (",
                      Differences(source.split_rule(), given)[0].Describe(),
                      "), so samples would move between training and held-out data. Leave the key out.");
    }
    *source.mutable_split_rule() = given;
  }
  // A source may come back after an amendment has removed or replaced it.
  const DataIdentity known = SplitRulesOfRun(saved, config);
  for (int i = 0; i < known.sources_size(); ++i) {
    if (known.sources(i).has_split_rule())
      *identity.mutable_sources(i)->mutable_split_rule() = known.sources(i).split_rule();
  }
  return identity;
}

// A fine-tune on the data of its base holds out what the base held out, even if the data has grown.
DataIdentity SplitRulesOfBase(const Config& config, const Path& folder) {
  if (config.train().init_from().empty()) return {};
  // Loading the weights will say what is wrong with that checkpoint.
  const absl::StatusOr<Path> checkpoint = FindCheckpoint(ResolveStage(config.train().init_from(), folder));
  const absl::StatusOr<Manifest> base = checkpoint.ok() ? ReadManifest(*checkpoint) : checkpoint.status();
  return base.ok() ? SplitRulesOfRun(*base, config.data()) : DataIdentity();
}

// Other filters or other stored embeddings make other samples usable, though the shards are the same.
absl::StatusOr<Strings> CountAgain(const Dataset& data, DataIdentity& identity) {
  const DataIdentity before = identity;
  for (DataIdentity::Source& source : *identity.mutable_sources()) source.clear_location();
  RETURN_IF_ERROR(data.Identify(identity).status());
  const auto total = [](const DataIdentity::Source& source) {
    return WithCommas(std::accumulate(source.shard_samples().begin(), source.shard_samples().end(), int64_t{0}));
  };
  Strings changes;
  for (int i = 0; i < identity.sources_size(); ++i) {
    DataIdentity::Source& source = *identity.mutable_sources(i);
    if (!source.has_order_batch() || std::ranges::equal(source.shard_samples(), before.sources(i).shard_samples()))
      continue;
    source.clear_order_batch();
    changes.push_back(absl::StrCat("it has ", total(source), " usable samples, and had ", total(before.sources(i))));
  }
  return changes;
}

// Describes how the files have changed since `saved`, and brings `identity` up to date.
absl::StatusOr<Strings> CompareData(const Manifest& saved, const DataConfig& config, const Dataset& data,
                                    bool counts_again, DataIdentity& identity) {
  const bool keeps_orders = std::ranges::all_of(identity.sources(), &DataIdentity::Source::has_order_batch) &&
                            identity.sources_size() == std::ssize(SourcesOf(saved.config().data()));
  ASSIGN_OR_RETURN(Strings changes, data.Identify(identity));
  for (int i = 0; const int match : MatchSources(saved.data(), SourcesOf(config))) {
    if (match >= 0 && match != i)
      changes.push_back(absl::StrCat("data.sources[", i, "] was data.sources[", match, "]"));
    ++i;
  }
  if (changes.empty() && keeps_orders && !data.HasShardsOf(saved.cursor())) {
    changes.emplace_back("it has other training shards or images");
    for (DataIdentity::Source& source : *identity.mutable_sources()) source.clear_order_batch();
  }
  if (!counts_again) return changes;
  ASSIGN_OR_RETURN(const Strings counted, CountAgain(data, identity));
  changes.insert(changes.end(), counted.begin(), counted.end());
  return changes;
}

// A phase that is repeated must have the data that it had the first time, which its checkpoint alone may not show.
absl::Status CheckDataOfRepeatedPhase(const Phase& phase) {
  const auto next_change = std::ranges::find_if(phase.amendments, [&](const Amendment& amendment) {
    return amendment.step() > phase.step && amendment.has_data_before();
  });
  if (next_change == phase.amendments.end() || next_change->data_before() == Fingerprint(phase.data))
    return absl::OkStatus();
  if (next_change->data_before() == 0) {
    LOG(WARNING) << "the record does not say what the data was until step " << next_change->step()
                 << ". If files were added in place since then, the run is not repeated exactly.";
    return absl::OkStatus();
  }
  return BadInput("data.url is not what it was until step ", next_change->step(),
                  ", when the run's data was amended. Restore the earlier data, or add --amend to go on with it as it "
                  "is now, which does not repeat the run.");
}

// Returns true if the data must be opened again, with the split rules that `phase.data` then has.
absl::StatusOr<bool> AmendData(const Config& config, bool may_amend, const Manifest& saved, const Dataset& data,
                               Phase& phase) {
  const Amendment* recorded = phase.NewAmendment();
  const bool may_differ = may_amend || recorded != nullptr;
  if (may_differ) {
    ASSIGN_OR_RETURN(const bool has_recovered, RecoverSplitRule(saved, data, phase.data));
    if (has_recovered) return true;
  }
  DataIdentity identity = phase.data;
  ASSIGN_OR_RETURN(const Strings changes,
                   CompareData(saved, config.data(), data, /*counts_again=*/may_differ, identity));
  if (!changes.empty() && !may_amend && (recorded == nullptr || !recorded->has_data_before())) {
    return BadInput("data.url has changed since step ", saved.step(), ": ", JoinChanges(changes),
                    ". Restore the data, or add --amend to go on with it as it is now.");
  }
  std::optional<Amendment> amendment = MakeAmendment(saved, config, changes);
  if (amendment && amendment->has_data_before()) {
    ASSIGN_OR_RETURN(const bool has_inherited,
                     InheritSplitRules(saved.data(), identity, SourcesOf(config.data()), phase.data));
    if (has_inherited) return true;
    for (int i = 0; i < identity.sources_size(); ++i)
      WarnIfSamplesAreRenamed(phase.data.sources(i), identity.sources(i));
  }
  phase.data = std::move(identity);
  phase.SetNewAmendment(std::move(amendment));
  return false;
}

// Returns the same.
absl::StatusOr<bool> IdentifyData(const Config& config, const RunOptions& options, const std::optional<Manifest>& saved,
                                  const Dataset& data, Phase& phase) {
  RETURN_IF_ERROR(data.Check());
  const bool may_amend = MayAmend(options, saved);
  if (saved) {
    ASSIGN_OR_RETURN(const bool opens_again, AmendData(config, may_amend, *saved, data, phase));
    if (opens_again) return true;
  } else {
    RETURN_IF_ERROR(data.Identify(phase.data).status());
  }
  if (!may_amend) RETURN_IF_ERROR(CheckDataOfRepeatedPhase(phase));
  for (DataIdentity::Source& source : *phase.data.mutable_sources()) {
    if (source.has_order_batch()) continue;
    source.set_order_batch(config.train().global_batch_size());
    source.set_order_step(phase.step);
    source.clear_edited();
  }
  return false;
}

}  // namespace

absl::StatusOr<TrainingData> OpenDataOfPhase(const Task& task, Communicator& group, const RunOptions& options,
                                             const std::optional<Manifest>& saved, Phase& phase) {
  RETURN_IF_ERROR(OnRankZero(group, [&]() -> absl::Status {
    if (saved) {
      ASSIGN_OR_RETURN(phase.data, CarryOver(*saved, task.config.data()));
    } else {
      phase.data = SplitRulesOfBase(task.config, options.folder);
    }
    return task.prepare_data(task.config.data(), options.folder);
  }));
  phase.Broadcast(group);
  // Only opening the data shows whether it needs other split rules than it was opened with.
  for (;;) {
    absl::StatusOr<TrainingData> opened =
        task.open_data(WithSplitRules(task.config.data(), phase.data), options.folder, group);
    RETURN_IF_ERROR(AllReduceStatus(group, opened.status()));
    bool opens_again = false;
    RETURN_IF_ERROR(LongWorkOnRankZero(group, [&]() -> absl::Status {
      ASSIGN_OR_RETURN(opens_again, IdentifyData(task.config, options, saved, *opened->data, phase));
      return absl::OkStatus();
    }));
    phase.Broadcast(group);
    if (AnyRank(group, opens_again)) continue;
    opened->data->UseIdentity(phase.data);
    return opened;
  }
}

DataCursor CursorOfPhase(const Phase& phase, const DataCursor& saved) {
  if (phase.NewAmendment() == nullptr) return saved;
  DataCursor cursor = saved;
  cursor.clear_fingerprint();
  cursor.clear_lanes();
  for (const DataCursor::Lane& lane : saved.lanes()) {
    const int source = lane.index() / kMostLanes;
    if (source < phase.data.sources_size() && phase.data.sources(source).order_step() < phase.step)
      *cursor.add_lanes() = lane;
  }
  return cursor;
}

}  // namespace dalle2
