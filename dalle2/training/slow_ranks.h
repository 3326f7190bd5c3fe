// Finds the ranks that hold a job up, from the times that all ranks report for each round of a few steps. It reads no
// clock. A rank is compared with the median of its pipeline stage, and is named only if it is slow in most of the last
// rounds, so a burst of noise names nobody.
#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <string>
#include <vector>

namespace dalle2 {

// One rank's means over the steps of a round.
struct RankTimes {
  double compute_s = 0;  // Without the waits for other ranks and for data.
  double data_s = 0;     // Waiting for its own loader.
  int stage = 0;
  int64_t samples = 1;  // That it computes in a step.
};

struct TimedRound {
  int64_t steps = 1;
  double step_s = 0;  // The job's, without saves and evaluations.
  std::vector<RankTimes> ranks;
};

struct SlowRank {
  enum class Cause : std::uint8_t { kCompute, kData };

  int rank = 0;
  Cause cause = Cause::kCompute;
  double own_s = 0;     // Of each step, in computing or in waiting for data.
  double others_s = 0;  // The same for the other ranks of its stage.
  double share = 0;     // Of the job's step, which would be that much shorter without the slow rank.
  double lost_s = 0;    // Of the job's time, since the rank became slow.
};

class SlowRanks {
 public:
  static constexpr int kWindow = 10;  // Rounds.

  // `ratio` is watchdog.slow_ratio.
  explicit SlowRanks(double ratio) : ratio_(ratio) {}

  struct Changes {
    std::vector<SlowRank> named;
    std::vector<SlowRank> recovered;  // As they were when they were last slow.
  };
  Changes Add(TimedRound round);

  std::vector<SlowRank> slow() const;

 private:
  struct Comparison {
    double own_s = 0;
    double others_s = 0;
    bool is_slow = false;
  };
  struct Round {
    TimedRound times;
    std::map<SlowRank::Cause, std::vector<Comparison>> compared;
  };

  int CountSlowRounds(int rank, SlowRank::Cause cause) const;
  SlowRank Measure(int rank, SlowRank::Cause cause, double pace_s) const;
  double HealthyPace() const;

  double ratio_;
  std::deque<Round> rounds_;
  std::map<std::pair<int, SlowRank::Cause>, SlowRank> slow_;
};

}  // namespace dalle2
