// Text for people: suggestions, counts, sizes and durations.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace dalle2 {

// " Did you mean X?" for the candidate nearest to `word`, or "" when none is near.
std::string DidYouMean(std::string_view word, const std::vector<std::string>& candidates);

std::string WithCommas(int64_t count);      // 21,916,614
std::string FormatBytes(int64_t bytes);     // 83.6 MiB
std::string FormatSeconds(double seconds);  // 42s, 3m05s, 2h10m, 6d04h

}  // namespace dalle2
