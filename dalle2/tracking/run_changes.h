// The amendments and branch points of a run, as its events tell them.
#pragma once

#include <cstdint>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "dalle2/tracking/run_events.h"

namespace dalle2 {

// All that changed after one step.
struct RunChange {
  int64_t step;
  std::string text;  // A line for each event.

  bool operator==(const RunChange&) const = default;
};

// The step and the text of each "amend" event that no later "withdraw" event has taken back.
std::set<std::pair<int64_t, std::string>> AmendmentsIn(const RunEvents& events);

// In order of their steps. A change that a restarted job has recorded again counts once.
std::vector<RunChange> ChangesOf(const RunEvents& events);

// What an "amend" or a "branch" event says, or "" for any other event.
std::string DescribeChange(const nlohmann::json& event);

// A field that is a count or a time. 0 if it is not there.
double NumberOf(const nlohmann::json& event, const char* key);

}  // namespace dalle2
