// Finds out which rank is at fault when a job stands still. Each rank has a thread that writes a pulse into the job's
// store and reads that of the next rank, so a rank that waits in any call, even for its GPU, is still watched.
#pragma once

#include <chrono>
#include <memory>
#include <string>
#include <vector>

#include "dalle2/distributed/comm/activity.h"
#include "dalle2/distributed/comm/world.h"

namespace dalle2 {

class Watchdog {
 public:
  // It records a fault that names the rank, and ends this process with status 1, if
  // - a rank gives no pulse for most of `timeout`, or of the activity's limit if that is shorter;
  // - this rank stands still in a step for the activity's limit, and waits for no rank that is doing something else;
  // - this rank's communication stands still for all of `timeout`; or
  // - NCCL fails.
  // In a world of one rank, only the second can happen.
  Watchdog(const World& world, std::vector<std::string> hosts, std::chrono::seconds timeout,
           std::shared_ptr<Activity> activity);
  Watchdog(const Watchdog&) = delete;
  Watchdog& operator=(const Watchdog&) = delete;
  ~Watchdog();

  // All ranks count the same calls, so the one with the fewest is the one that the others wait for.
  void CountCall();

  // After a collective has failed. It records the fault, and takes a few seconds.
  std::string Explain();

 private:
  class State;
  std::shared_ptr<State> state_;  // Shared with the thread, which may be stuck in a call to a frozen store.
};

}  // namespace dalle2
