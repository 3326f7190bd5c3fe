// The Communicator on c10d: Gloo for what is on the host, and NCCL for what is on a GPU.
#pragma once

#include <chrono>
#include <memory>

#include "absl/status/statusor.h"
#include "dalle2/distributed/comm/communicator.h"
#include "dalle2/distributed/comm/world.h"

namespace dalle2 {

// Meets the other ranks. If they meet on a loopback address, nothing listens on any other.
absl::StatusOr<std::unique_ptr<Communicator>> Connect(World world, std::chrono::seconds timeout);

}  // namespace dalle2
