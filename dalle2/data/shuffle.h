// Orders that are the same in every build, which those of std::shuffle are not.
#pragma once

#include <bit>
#include <cstdint>
#include <vector>

#include "dalle2/base/hash.h"

namespace dalle2 {

// Fisher-Yates.
template <typename T>
void Shuffle(std::vector<T>& items, uint64_t seed) {
  for (size_t i = items.size(); i > 1; --i) std::swap(items[i - 1], items[Hash(seed, i) % i]);
}

// Element `index` of a permutation of [0, size) that takes no memory: a Feistel network, applied until it gives a
// number within the range (Black and Rogaway, 2002).
inline uint64_t Permuted(uint64_t index, uint64_t size, uint64_t seed) {
  const int half = (static_cast<int>(std::bit_width(size)) + 1) / 2;
  const uint64_t mask = (uint64_t{1} << half) - 1;
  do {
    for (uint64_t round = 0; round < 8; ++round) {
      const uint64_t right = index & mask;
      index = (right << half) | (((index >> half) ^ Hash(seed + round, right)) & mask);
    }
  } while (index >= size);
  return index;
}

}  // namespace dalle2
