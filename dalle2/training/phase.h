// A phase is the stretch of a run from one amendment to the next, in which the config and the data stay the same.
//
// A job usually runs only the last phase. It runs earlier ones if it starts from a checkpoint before the last
// amendment, as after a damaged checkpoint or with --replay. Each phase ends with a save, and the next one starts from
// that.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "dalle2/checkpoint/amendments.h"
#include "dalle2/distributed/comm/communicator.h"

namespace dalle2 {

// The same on all ranks.
struct Phase {
  int64_t step = 0;       // Of the checkpoint that this job goes on from.
  Amendments amendments;  // All of the run's: earlier ones, the one at `step`, and those that are yet to be repeated.
  std::vector<BranchPoint> branch_points;
  DataIdentity data;

  // The one that is made at `step`, or null.
  const Amendment* NewAmendment() const;
  // The one that ends this phase, or null.
  const Amendment* NextAmendment() const;
  // The run's first n steps hold this many samples, plus n times the phase's batch size.
  int64_t SampleOffset(int64_t global_batch) const;
  // The config of this phase, from that of the run's last phase.
  Config ConfigFrom(const Config& last) const;
  // Makes the amendment at `step` this one, or with none removes it.
  void SetNewAmendment(std::optional<Amendment> amendment);

  // Puts the record into the manifest of a later step, which has its config.
  void AddTo(Manifest& manifest) const;
  // Gives all ranks rank 0's.
  void Broadcast(Communicator& group);
};

// The phase that the run in `folder` is in, without its data. `saved` is its newest checkpoint. If `config` is not the
// last one that the run recorded, the user has a new plan, and amendments that are yet to be repeated are dropped.
absl::StatusOr<Phase> ReadPhase(const Path& folder, const std::optional<Manifest>& saved, const Config& config);

// The amendment that leads from a checkpoint to `config`, or nothing if nothing changes. `data_changes` describes how
// the files of the data have changed.
std::optional<Amendment> MakeAmendment(const Manifest& saved, const Config& config,
                                       const std::vector<std::string>& data_changes);

}  // namespace dalle2
