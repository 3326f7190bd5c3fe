#include "dalle2/training/odd_ranks.h"

#include <map>
#include <utility>

namespace dalle2 {
namespace {

std::map<uint64_t, int> GroupSizes(const std::vector<uint64_t>& groups) {
  std::map<uint64_t, int> sizes;
  for (const uint64_t group : groups) ++sizes[group];
  return sizes;
}

}  // namespace

OddRanks FindOddRanks(const std::vector<uint64_t>& groups, const std::vector<uint64_t>& values) {
  const std::map<uint64_t, int> sizes = GroupSizes(groups);
  std::map<std::pair<uint64_t, uint64_t>, int> votes;
  std::map<uint64_t, uint64_t> majorities;
  for (size_t rank = 0; rank < groups.size(); ++rank) {
    const int count = ++votes[{groups[rank], values[rank]}];
    if (2 * count > sizes.at(groups[rank])) majorities[groups[rank]] = values[rank];
  }
  OddRanks odd;
  for (int rank = 0; rank < std::ssize(groups); ++rank) {
    const auto majority = majorities.find(groups[rank]);
    if (majority == majorities.end()) {
      odd.tied.push_back(rank);
    } else if (majority->second != values[rank]) {
      odd.outvoted.push_back(rank);
    }
  }
  return odd;
}

std::vector<int> RanksWithoutPeer(const std::vector<uint64_t>& groups) {
  const std::map<uint64_t, int> sizes = GroupSizes(groups);
  std::vector<int> ranks;
  for (int rank = 0; rank < std::ssize(groups); ++rank) {
    if (sizes.at(groups[rank]) == 1) ranks.push_back(rank);
  }
  return ranks;
}

}  // namespace dalle2
