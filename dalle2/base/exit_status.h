// Users' job scripts depend on these.
#pragma once

namespace dalle2 {

inline constexpr int kExitDone = 0;
inline constexpr int kExitFailure = 1;
inline constexpr int kExitBadInput = 2;
inline constexpr int kExitRunAgain = 75;  // Saved after a signal. EX_TEMPFAIL of sysexits.h.

}  // namespace dalle2
