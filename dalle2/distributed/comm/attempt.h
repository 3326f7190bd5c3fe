// Names one attempt of a job whose store outlives it, as that of torchrun's agent does.
//
// TORCHELASTIC_RESTART_COUNT cannot be that name. Each agent counts only the failures of its own workers, so the count
// differs between nodes, and it stays the same when a node joins or leaves.
#pragma once

#include <chrono>
#include <string>

#include "absl/status/statusor.h"
#include "dalle2/distributed/comm/world.h"

namespace dalle2 {

// All ranks call it, and get a name that no earlier attempt has used in the store at the world's master.
absl::StatusOr<std::string> AgreeOnAttempt(const World& world, std::chrono::seconds timeout);

}  // namespace dalle2
