// Ends a run that skips too much of its data. It counts over all ranks and since the run's first step, so the step at
// which a run stops depends neither on the ranks nor on interruptions.
//
// Protocol: each rank adds its batches' counts. The total can be over the limit only if some rank's own part is, so the
// ranks vote on MayBeSpent(), and add their counts up only when that vote is raised or a checkpoint needs them.
#pragma once

#include "dalle2/data/skip_log.h"
#include "dalle2/distributed/comm/communicator.h"

namespace dalle2 {

class SkipBudget {
 public:
  // `group` has the ranks that share each batch.
  SkipBudget(Communicator& group, double most_share) : group_(group), most_share_(most_share) {}

  void Resume(const SkipCount& total) { total_ = total; }
  void Add(const SkipCount& batch) { own_.Add(batch); }

  // `next` is this rank's count for a batch that is not yet added.
  bool MayBeSpent(const SkipCount& next) const;
  // All ranks call it. The result includes all ranks' `next`.
  SkipCount Total(const SkipCount& next = {});

 private:
  Communicator& group_;
  double most_share_;
  SkipCount total_;  // When the ranks last added up.
  SkipCount own_;    // Since then.
};

}  // namespace dalle2
