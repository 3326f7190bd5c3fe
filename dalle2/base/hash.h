// Hashes that are the same in every build and on every machine, which absl::Hash and std::hash are not.
// Seeds, splits and shuffles derive from them: changing one changes every run.
#pragma once

#include <cstdint>
#include <string_view>

namespace dalle2 {

// The output function of SplitMix64 (Steele, Lea and Flood, 2014).
constexpr uint64_t Mix(uint64_t x) {
  x += 0x9e3779b97f4a7c15;
  x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9;
  x = (x ^ (x >> 27)) * 0x94d049bb133111eb;
  return x ^ (x >> 31);
}

constexpr uint64_t Hash(uint64_t seed, uint64_t value) { return Mix(Mix(seed) ^ value); }

constexpr uint64_t Hash(uint64_t seed, std::string_view text) {
  uint64_t hash = Hash(seed, text.size());
  for (const char c : text) hash = Mix(hash ^ static_cast<uint8_t>(c));
  return hash;
}

// In [0, 1).
constexpr double UnitInterval(uint64_t hash) { return static_cast<double>(hash >> 11) * 0x1p-53; }

}  // namespace dalle2
