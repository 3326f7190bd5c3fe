#include "dalle2/training/data_changes.h"

#include <map>
#include <numeric>

#include "dalle2/base/hash.h"
#include "dalle2/base/status.h"
#include "dalle2/base/strings.h"
#include "dalle2/config/differences.h"
#include "dalle2/data/collection.h"
#include "dalle2/data/identity.h"
#include "dalle2/data/loader/lane.h"
#include "dalle2/training/branch.h"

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
    const DataConfig::SplitRule& given = sources[i].split_rule();
    if (given.ByteSizeLong() == 0) continue;
    if (source.has_split_rule() && !Differences(source.split_rule(), given).empty()) {
      return BadInput("data.split_rule is not the rule that the run began with (",
                      Differences(source.split_rule(), given)[0].Describe(),
                      "), so samples would move between training and held-out data. Leave the key out.");
    }
    *source.mutable_split_rule() = given;
  }
  return identity;
}

// Older checkpoints did not record their rules. If the data has changed since one of those, this finds the rule from
// the checkpoint's cursor, and returns true: the data must then be opened again.
absl::StatusOr<bool> RecoverSplitRule(const Manifest& saved, const Dataset& data, DataIdentity& identity) {
  const auto has_rule = [](const DataIdentity::Source& source) { return source.has_split_rule(); };
  if (std::ranges::any_of(saved.data().sources(), has_rule) || std::ranges::all_of(identity.sources(), has_rule) ||
      data.HasShardsOf(saved.cursor()))
    return false;
  const std::optional<DataConfig::SplitRule> rule = data.SplitRuleOf(saved.cursor());
  if (!rule) {
    return BadInput("the data has changed since step ", saved.step(),
                    ", and that checkpoint does not record how its data was split. First take one step on the earlier "
                    "data, with --max_steps=",
                    saved.step() + 1, ". The run can then be amended.");
  }
  *identity.mutable_sources(0)->mutable_split_rule() = *rule;
  return rule->ByteSizeLong() > 0;
}

// A shard's splits follow from the number in its name, and from how many earlier shards have that number.
absl::Status CheckNoShardIsRenumbered(const DataIdentity::Source& before, const DataIdentity::Source& now) {
  const auto contents = [](const DataPart& part) {
    return std::pair(part.bytes(), part.digest() != 0 ? part.digest() : Hash(part.stamp(), part.name()));
  };
  std::map<std::pair<int64_t, uint64_t>, const DataPart*> gone;
  std::map<uint64_t, const DataPart*> earlier;
  for (const DataPart& part : before.parts()) earlier[part.id()] = &part;
  std::vector<const DataPart*> arrived;
  for (const DataPart& part : now.parts()) {
    const auto same_id = earlier.find(part.id());
    if (same_id != earlier.end() && contents(*same_id->second) == contents(part)) {
      earlier.erase(same_id);
    } else {
      arrived.push_back(&part);
    }
  }
  for (const auto& [id, part] : earlier) {
    if (!part->has_images() && (part->digest() != 0 || part->stamp() != 0)) gone[contents(*part)] = part;
  }
  for (const DataPart* part : arrived) {
    if (!gone.contains(contents(*part))) continue;
    return BadInput(part->name(), " has the contents that ", gone.at(contents(*part))->name(),
                    " had, under another number or at another place among shards of one number. Its samples would move "
                    "between training and held-out data. Keep the earlier shards' names and order, and add new ones "
                    "after them.");
  }
  return absl::OkStatus();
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
absl::StatusOr<Strings> CompareData(const Manifest& saved, const Dataset& data, bool counts_again,
                                    DataIdentity& identity) {
  const DataIdentity before = identity;
  const bool keeps_orders = std::ranges::all_of(before.sources(), &DataIdentity::Source::has_order_batch) &&
                            before.sources_size() == std::ssize(SourcesOf(saved.config().data()));
  ASSIGN_OR_RETURN(Strings changes, data.Identify(identity));
  for (int i = 0; i < identity.sources_size(); ++i)
    RETURN_IF_ERROR(CheckNoShardIsRenumbered(before.sources(i), identity.sources(i)));
  if (changes.empty() && keeps_orders && !data.HasShardsOf(saved.cursor())) {
    changes.emplace_back("it has other training shards or images");
    for (DataIdentity::Source& source : *identity.mutable_sources()) source.clear_order_batch();
  }
  if (!counts_again) return changes;
  ASSIGN_OR_RETURN(const Strings counted, CountAgain(data, identity));
  changes.insert(changes.end(), counted.begin(), counted.end());
  return changes;
}

absl::Status IdentifyData(const Config& config, const RunOptions& options, const std::optional<Manifest>& saved,
                          const Dataset& data, Phase& phase) {
  RETURN_IF_ERROR(data.Check());
  if (saved) {
    const Amendment* recorded = phase.NewAmendment();
    const bool may_amend = MayAmend(options, saved);
    ASSIGN_OR_RETURN(const Strings changes, CompareData(*saved, data, may_amend || recorded != nullptr, phase.data));
    if (!changes.empty() && !may_amend && (recorded == nullptr || !recorded->has_data_before())) {
      return BadInput("data.url has changed since step ", saved->step(), ": ", JoinChanges(changes),
                      ". Restore the data, or add --amend to go on with it as it is now.");
    }
    phase.SetNewAmendment(MakeAmendment(*saved, config, changes));
  } else {
    RETURN_IF_ERROR(data.Identify(phase.data).status());
    const auto grown = std::ranges::find_if(phase.amendments, &Amendment::has_data_before);
    if (grown != phase.amendments.end() && grown->data_before() != 0 &&
        grown->data_before() != Fingerprint(phase.data)) {
      return BadInput("data.url is not what it was until step ", grown->step(),
                      " of the run that is replayed. Restore the earlier data, or start from a later checkpoint with "
                      "--from.");
    }
  }
  for (DataIdentity::Source& source : *phase.data.mutable_sources()) {
    if (source.has_order_batch()) continue;
    source.set_order_batch(config.train().global_batch_size());
    source.set_order_step(phase.step);
    source.clear_edited();
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<TrainingData> OpenDataOfPhase(const Task& task, Communicator& group, const RunOptions& options,
                                             const std::optional<Manifest>& saved, Phase& phase) {
  const auto open = [&]() -> absl::StatusOr<TrainingData> {
    phase.Broadcast(group);
    absl::StatusOr<TrainingData> opened =
        task.open_data(WithSplitRules(task.config.data(), phase.data), options.folder, group);
    RETURN_IF_ERROR(AllReduceStatus(group, opened.status()));
    return opened;
  };
  RETURN_IF_ERROR(OnRankZero(group, [&]() -> absl::Status {
    if (saved) {
      ASSIGN_OR_RETURN(phase.data, CarryOver(*saved, task.config.data()));
    }
    return task.prepare_data(options.folder);
  }));
  ASSIGN_OR_RETURN(TrainingData opened, open());

  bool has_recovered_rule = false;
  RETURN_IF_ERROR(OnRankZero(group, [&]() -> absl::Status {
    if (!saved || (!MayAmend(options, saved) && phase.NewAmendment() == nullptr)) return absl::OkStatus();
    ASSIGN_OR_RETURN(has_recovered_rule, RecoverSplitRule(*saved, *opened.data, phase.data));
    return absl::OkStatus();
  }));
  if (AnyRank(group, has_recovered_rule)) {
    opened = {};
    ASSIGN_OR_RETURN(opened, open());
  }

  RETURN_IF_ERROR(
      LongWorkOnRankZero(group, [&] { return IdentifyData(task.config, options, saved, *opened.data, phase); }));
  phase.Broadcast(group);
  opened.data->UseIdentity(phase.data);
  return opened;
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
