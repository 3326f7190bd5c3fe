// Keeps each sample in its split when a run's data is amended.
//
// A sample's split follows from its own name, from the number of its shard, and from the rule of its source. The first
// is up to the user. This looks after the other two.
#pragma once

#include <vector>

#include "absl/status/statusor.h"
#include "dalle2/config/checkpoint.pb.h"
#include "dalle2/data/source.h"

namespace dalle2 {

// For each source of `config`, the rule by which a run has split the data at that location, now or before an amendment.
// A source that the run never had, or for which the config has a rule or other splits, gets none.
DataIdentity SplitRulesOfRun(const Manifest& run, const DataConfig& config);

// Warns if a source has changed in a way that may give its samples other names, which nothing can check.
void WarnIfSamplesAreRenamed(const DataIdentity::Source& before, const DataIdentity::Source& now);

// The next two take `carried`, which is what the data was opened with. They return true if they have changed a rule in
// it, and the data must then be opened again.

// Older checkpoints did not record their rules. If the data has changed since one of those, this finds the rule from
// the checkpoint's cursor.
absl::StatusOr<bool> RecoverSplitRule(const Manifest& saved, const Dataset& data, DataIdentity& carried);

// Gives each source of `now` the rule that its shards had in `before`, even if they were in another source there. It is
// an error if no rule can keep their splits. `given` has the rules that the config itself sets.
absl::StatusOr<bool> InheritSplitRules(const DataIdentity& before, const DataIdentity& now,
                                       const std::vector<DataConfig::Source>& given, DataIdentity& carried);

}  // namespace dalle2
