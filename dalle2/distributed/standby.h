// Leaves some of the processes that a launcher has started out of the job. The others are numbered anew and meet again.
//
// A process that is left out stands by, and ends when and as the job does. If it ended at once, srun would soon kill
// the job, and torchrun's agent on a node with no other worker would close the rendezvous for all.
#pragma once

#include <chrono>
#include <vector>

#include "absl/status/statusor.h"
#include "dalle2/distributed/job.h"

namespace dalle2 {

class Standby {
 public:
  // All ranks call it with the same `kept`, which is in order and not empty. On those ranks it replaces the meeting's
  // world and group.
  static absl::StatusOr<Standby> KeepOnly(const std::vector<int>& kept, std::chrono::seconds timeout, Meeting& meeting);

  bool is_left_out() const { return connection_ >= 0; }

  // On a process that is left out. Returns the status given to Release, or 1 if the job's rank 0 ends without that.
  int WaitForJob() const;

  // The ranks of the job call it when they have ended well.
  void Release(int exit_status) const;

 private:
  // These stay open until the process ends.
  int listener_ = -1;    // On the job's rank 0.
  int connection_ = -1;  // To that listener.
};

}  // namespace dalle2
