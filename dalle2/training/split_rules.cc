#include "dalle2/training/split_rules.h"

#include <map>

#include "dalle2/base/hash.h"
#include "dalle2/base/status.h"
#include "dalle2/config/differences.h"
#include "dalle2/data/collection.h"
#include "dalle2/data/identity.h"

namespace dalle2 {
namespace {

bool SameRule(const DataConfig::SplitRule& a, const DataConfig::SplitRule& b) {
  return a.SerializeAsString() == b.SerializeAsString();
}

// Finds shards by their contents. Data that is too large for digests is known by its files' names, sizes and times.
class ShardIndex {
 public:
  struct Entry {
    const DataIdentity::Source* source;
    const DataPart* part;
  };

  explicit ShardIndex(const DataIdentity& identity) {
    for (const DataIdentity::Source& source : identity.sources()) {
      for (const DataPart& part : source.parts()) {
        if (part.has_images()) continue;
        if (part.digest() != 0) entries_.emplace(part.digest(), Entry{&source, &part});
        if (part.stamp() != 0) entries_.emplace(StampKey(part), Entry{&source, &part});
      }
    }
  }

  std::vector<Entry> Find(const DataPart& part) const {
    std::vector<Entry> found;
    for (const uint64_t key : {part.digest(), StampKey(part)}) {
      const auto [begin, end] = entries_.equal_range(key);
      for (const auto& [unused, entry] : std::ranges::subrange(begin, end)) {
        if (part.digest() == 0 || entry.part->digest() == 0 || part.digest() == entry.part->digest())
          found.push_back(entry);
      }
    }
    return found;
  }

  bool HasWithSameId(const DataPart& part) const {
    return std::ranges::any_of(Find(part), [&](const Entry& entry) { return entry.part->id() == part.id(); });
  }

 private:
  static uint64_t StampKey(const DataPart& part) { return Hash(Hash(part.stamp(), part.bytes()), part.name()); }

  std::multimap<uint64_t, Entry> entries_;
};

// The rule under which this shard was split before, or null if the shard is new or the rule was not recorded.
absl::StatusOr<const DataConfig::SplitRule*> EarlierRule(const DataPart& part, const DataConfig::SplitRule& present,
                                                         const ShardIndex& before, const ShardIndex& now) {
  const DataConfig::SplitRule* rule = nullptr;
  const bool keeps_its_id = before.HasWithSameId(part);
  for (const auto& [source, earlier] : before.Find(part)) {
    if (!keeps_its_id && !now.HasWithSameId(*earlier)) {
      return BadInput(part.name(), " has the contents that ", earlier->name(),
                      " had, under another number or at another place among shards of one number. Its samples would "
                      "move between training and held-out data. Keep the earlier shards' names and order, and add new "
                      "ones after them.");
    }
    if (earlier->id() != part.id() || !source->has_split_rule()) continue;
    if (rule == nullptr || SameRule(source->split_rule(), present)) rule = &source->split_rule();
  }
  return rule;
}

}  // namespace

DataIdentity SplitRulesOfRun(const Manifest& run, const DataConfig& config) {
  std::map<std::string, DataConfig::SplitRule> rules;
  for (const Amendment& amendment : run.amendments()) {
    for (const DataConfig::Source& source : SourcesOf(amendment.before().data()))
      rules[LocationOf(source)] = source.split_rule();
  }
  for (const DataIdentity::Source& source : run.data().sources()) rules[source.location()] = source.split_rule();
  const DataConfig& trained_on = run.config().data();
  const bool has_same_splits =
      Differences(trained_on.splits(), config.splits()).empty() && config.max_rows() == trained_on.max_rows();
  DataIdentity identity;
  for (const DataConfig::Source& source : SourcesOf(config)) {
    DataIdentity::Source& found = *identity.add_sources();
    const DataConfig::SplitRule& rule = rules[LocationOf(source)];
    if (has_same_splits && source.split_rule().ByteSizeLong() == 0 && rule.ByteSizeLong() > 0)
      *found.mutable_split_rule() = rule;
  }
  return identity;
}

void WarnIfSamplesAreRenamed(const DataIdentity::Source& before, const DataIdentity::Source& now) {
  if (before.parts().empty() || now.parts().empty()) return;
  const bool was_folder = before.parts(0).has_images();
  const bool is_folder = now.parts(0).has_images();
  const bool has_same_names = std::ranges::equal(before.parts(), now.parts(), {}, &DataPart::names, &DataPart::names);
  const bool has_new_root = is_folder && before.location() != now.location() && !has_same_names;
  LOG_IF(WARNING, was_folder != is_folder || has_new_root)
      << now.location() << " takes the place of " << before.location()
      << ". A sample's split follows from its path within the folder, or from its shard and key. Samples that have "
         "another path or shard now count as new, so held-out ones among them may be trained on. To add data, keep "
         "the earlier data as it was, as one of data.sources.";
}

absl::StatusOr<bool> RecoverSplitRule(const Manifest& saved, const Dataset& data, DataIdentity& carried) {
  const auto has_rule = [](const DataIdentity::Source& source) { return source.has_split_rule(); };
  if (std::ranges::any_of(saved.data().sources(), has_rule) || std::ranges::all_of(carried.sources(), has_rule) ||
      data.HasShardsOf(saved.cursor()))
    return false;
  const std::optional<DataConfig::SplitRule> rule = data.SplitRuleOf(saved.cursor());
  if (!rule) {
    return BadInput("the data has changed since step ", saved.step(),
                    ", and that checkpoint does not record how its data was split. First take one step on the earlier "
                    "data, with --max_steps=",
                    saved.step() + 1, ". The run can then be amended.");
  }
  *carried.mutable_sources(0)->mutable_split_rule() = *rule;
  return rule->ByteSizeLong() > 0;
}

absl::StatusOr<bool> InheritSplitRules(const DataIdentity& before, const DataIdentity& now,
                                       const std::vector<DataConfig::Source>& given, DataIdentity& carried) {
  const ShardIndex earlier_shards(before);
  const ShardIndex present_shards(now);
  bool has_changed = false;
  for (int i = 0; i < now.sources_size(); ++i) {
    const DataIdentity::Source& source = now.sources(i);
    const DataConfig::SplitRule* inherited = nullptr;
    for (const DataPart& part : source.parts()) {
      ASSIGN_OR_RETURN(const DataConfig::SplitRule* rule,
                       EarlierRule(part, source.split_rule(), earlier_shards, present_shards));
      if (rule == nullptr) continue;
      if (inherited != nullptr && !SameRule(*inherited, *rule)) {
        return BadInput(source.location(), " joins shards that the run has split by different rules, so samples would ",
                        "move between training and held-out data. Keep them apart in data.sources.");
      }
      inherited = rule;
    }
    if (inherited == nullptr || SameRule(*inherited, source.split_rule())) continue;
    if (given[i].split_rule().ByteSizeLong() > 0) {
      return BadInput("the split_rule of ", source.location(),
                      " is not the rule that its shards had, so samples would ",
                      "move between training and held-out data. Leave the key out.");
    }
    has_changed = has_changed || !SameRule(*inherited, carried.sources(i).split_rule());
    *carried.mutable_sources(i)->mutable_split_rule() = *inherited;
  }
  return has_changed;
}

}  // namespace dalle2
