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

// Both take `carried`, which is what the data was opened with. They return true if they have changed a rule in it, and
// the data must then be opened again.

// Older checkpoints did not record their rules. If the data has changed since one of those, this finds the rule from
// the checkpoint's cursor.
absl::StatusOr<bool> RecoverSplitRule(const Manifest& saved, const Dataset& data, DataIdentity& carried);

// Gives each source of `now` the rule that its shards had in `before`, even if they were in another source there. It is
// an error if no rule can keep their splits. `given` has the rules that the config itself sets.
absl::StatusOr<bool> InheritSplitRules(const DataIdentity& before, const DataIdentity& now,
                                       const std::vector<DataConfig::Source>& given, DataIdentity& carried);

}  // namespace dalle2
