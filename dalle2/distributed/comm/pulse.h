// What each rank's watchdog tells the others, and whom that blames when a job stands still.
#pragma once

#include <string>
#include <vector>

#include "dalle2/distributed/comm/activity.h"
#include "dalle2/faults/fault_record.h"

namespace dalle2 {

struct Pulse {
  static Pulse Parse(const std::string& text);
  std::string Print() const;

  int64_t beats = 0;
  int64_t calls = 0;  // All ranks count the same calls, so the others wait for the one with the fewest.
  Activity::State state = Activity::State::kElsewhere;
  bool in_step = false;
  bool overdue = false;  // It has stood still in a step for longer than the step's limit.
};

struct Blame {
  static Blame Parse(const std::string& text);
  std::string Print() const;

  FaultKind kind = FaultKind::kHang;
  std::vector<int> culprits;
  std::string text;  // It is empty if there is no fault.
};

// "rank 3 on n2". `hosts` is indexed by rank.
std::string NameRank(const std::vector<std::string>& hosts, int rank);

// Blames these ranks, which give no pulse.
Blame BlameSilent(const std::vector<std::string>& hosts, std::vector<int> ranks, FaultKind kind);

// For a job whose ranks all give a pulse.
Blame BlameAmongLiving(const std::vector<std::string>& hosts, const std::vector<Pulse>& pulses);

}  // namespace dalle2
