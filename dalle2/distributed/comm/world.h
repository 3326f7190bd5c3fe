// Which rank this process is, as its launcher says: torchrun, Open MPI, MPICH or Intel MPI, srun, or --nproc, which may
// also run under one of the others.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "dalle2/base/environment.h"

namespace dalle2 {

// What --nproc tells the processes that it starts.
inline constexpr const char* kNprocVariable = "DALLE2_NPROC";
inline constexpr const char* kNprocIndexVariable = "DALLE2_NPROC_INDEX";
inline constexpr const char* kStorePortVariable = "DALLE2_STORE_PORT";
inline constexpr const char* kStoreSocketVariable = "DALLE2_STORE_SOCKET";

struct World {
  std::string launcher;  // For messages. Empty for a lone process.
  int rank = 0;
  int size = 1;
  int local_rank = 0;  // Among the ranks of this node.
  int local_size = 1;

  // Where the ranks meet.
  std::string master_host = "127.0.0.1";
  int master_port = 0;
  int master_socket = -1;        // If rank 0 inherits a socket that already listens there.
  bool launcher_serves = false;  // torchrun's agent is already listening there.
  std::string attempt;           // Set by Connect. It keeps a restarted job from reading the last attempt's keys.
};

absl::StatusOr<World> WorldFromEnvironment(const Environment& environment);

// Expands Slurm's "n[01-03,07],m5".
absl::StatusOr<std::vector<std::string>> ExpandNodeList(std::string_view list);

}  // namespace dalle2
