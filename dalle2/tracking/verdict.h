// Says in words how a run is going. docs/watching.md has the rules.
#pragma once

#include <string>

#include "dalle2/tracking/curves.h"

namespace dalle2 {

struct Verdict {
  enum class Trend { kTooEarly, kImproving, kLevel, kOverfitting, kWorsening };

  Trend trend;
  std::string headline;
  std::string reason;
  std::string loader;
};

// It goes by `metric`, or if that is "" by the most telling one that the run has.
Verdict AssessRun(const Curves& curves, const std::string& metric, bool higher_is_better);

}  // namespace dalle2
