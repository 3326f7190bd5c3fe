// Which ranks are wrong, if ranks that should have the same value do not.
#pragma once

#include <cstdint>
#include <vector>

namespace dalle2 {

// Both lists are in ascending order.
struct OddRanks {
  bool empty() const { return outvoted.empty() && tied.empty(); }

  std::vector<int> outvoted;  // More than half of their group agree on another value.
  std::vector<int> tied;      // All ranks of each group in which no value has such a majority.
};

// Both are indexed by rank. Ranks with equal `groups` should have equal `values`.
OddRanks FindOddRanks(const std::vector<uint64_t>& groups, const std::vector<uint64_t>& values);

// The ranks that are alone in their group.
std::vector<int> RanksWithoutPeer(const std::vector<uint64_t>& groups);

}  // namespace dalle2
