#include "dalle2/training/slow_ranks.h"

#include <algorithm>
#include <ranges>

namespace dalle2 {
namespace {

using enum SlowRank::Cause;

// Of the rounds in the window. The gap between the two keeps a rank from being named again and again.
constexpr int kSlowRoundsToName = 9;
constexpr int kSlowRoundsToRecover = 3;

// Of an even count it is the upper one, which errs towards naming nobody.
double Median(std::vector<double> values) {
  const auto middle = values.begin() + std::ssize(values) / 2;
  std::ranges::nth_element(values, middle);
  return *middle;
}

// The median time of the other ranks in this rank's stage, or the rank's own if there are none.
double TimeOfOthers(const std::vector<RankTimes>& ranks, int rank, double RankTimes::* time) {
  std::vector<double> times;
  for (int other = 0; other < std::ssize(ranks); ++other) {
    if (other == rank || ranks[other].stage != ranks[rank].stage) continue;
    // More samples may take longer in proportion. Fewer need not take less, since part of a step's cost is fixed.
    const double more = static_cast<double>(ranks[rank].samples) / static_cast<double>(ranks[other].samples);
    times.push_back(ranks[other].*time * std::max(more, 1.0));
  }
  return times.empty() ? ranks[rank].*time : Median(times);
}

// What a longer wait for data adds to a step. A GPU may still be computing the step before, and that part is free.
double CostOfData(double extra_wait_s, double step_s, double compute_s) {
  return std::max(std::min(extra_wait_s, step_s - compute_s), 0.0);
}

}  // namespace

SlowRanks::Changes SlowRanks::Add(TimedRound round) {
  const auto ranks = static_cast<int>(round.ranks.size());
  const double longest_s = std::ranges::max(round.ranks, {}, &RankTimes::compute_s).compute_s;
  std::map<SlowRank::Cause, std::vector<Comparison>> compared;
  for (int rank = 0; rank < ranks; ++rank) {
    const RankTimes& own = round.ranks[rank];
    const double compute_s = TimeOfOthers(round.ranks, rank, &RankTimes::compute_s);
    compared[kCompute].push_back({own.compute_s, compute_s, own.compute_s > ratio_ * compute_s});
    const double data_s = TimeOfOthers(round.ranks, rank, &RankTimes::data_s);
    const double without_s = round.step_s - CostOfData(own.data_s - data_s, round.step_s, longest_s);
    compared[kData].push_back({own.data_s, data_s, round.step_s > ratio_ * without_s});
  }
  const auto steps = static_cast<double>(round.steps);
  const double round_s = steps * round.step_s;
  rounds_.push_back({std::move(round), std::move(compared)});
  if (std::ssize(rounds_) > kWindow) rounds_.pop_front();
  if (std::ssize(rounds_) < kWindow) return {};

  double window_s = 0;
  for (const Round& each : rounds_) window_s += static_cast<double>(each.times.steps) * each.times.step_s;
  const double pace_s = HealthyPace();
  Changes changes;
  for (int rank = 0; rank < ranks; ++rank) {
    for (const SlowRank::Cause cause : {kCompute, kData}) {
      const int slow_rounds = CountSlowRounds(rank, cause);
      const auto known = slow_.find({rank, cause});
      if (known == slow_.end()) {
        if (slow_rounds < kSlowRoundsToName) continue;
        SlowRank found = Measure(rank, cause, pace_s);
        found.lost_s = found.share * window_s * slow_rounds / kWindow;
        slow_[{rank, cause}] = found;
        changes.named.push_back(found);
      } else if (slow_rounds <= kSlowRoundsToRecover) {
        changes.recovered.push_back(known->second);
        slow_.erase(known);
      } else if (rounds_.back().compared.at(cause)[rank].is_slow) {
        SlowRank found = slow_rounds >= kSlowRoundsToName ? Measure(rank, cause, pace_s) : known->second;
        found.lost_s = known->second.lost_s + found.share * round_s;
        known->second = found;
      }
    }
  }
  return changes;
}

std::vector<SlowRank> SlowRanks::slow() const {
  const auto values = std::views::values(slow_);
  return {values.begin(), values.end()};
}

int SlowRanks::CountSlowRounds(int rank, SlowRank::Cause cause) const {
  const auto is_slow = [&](const Round& round) { return round.compared.at(cause)[rank].is_slow; };
  return static_cast<int>(std::ranges::count_if(rounds_, is_slow));
}

// The compute time of the slowest rank that is not slow. It would set the job's pace, whichever stage it is in.
double SlowRanks::HealthyPace() const {
  double pace_s = 0;
  for (int rank = 0; rank < std::ssize(rounds_.back().times.ranks); ++rank) {
    if (CountSlowRounds(rank, kCompute) > kSlowRoundsToRecover) continue;
    std::vector<double> times;
    times.reserve(rounds_.size());
    for (const Round& round : rounds_) times.push_back(round.times.ranks[rank].compute_s);
    pace_s = std::max(pace_s, Median(times));
  }
  return pace_s;
}

SlowRank SlowRanks::Measure(int rank, SlowRank::Cause cause, double pace_s) const {
  std::vector<double> own;
  std::vector<double> others;
  std::vector<double> steps;
  for (const Round& round : rounds_) {
    own.push_back(round.compared.at(cause)[rank].own_s);
    others.push_back(round.compared.at(cause)[rank].others_s);
    steps.push_back(round.times.step_s);
  }
  SlowRank slow = {.rank = rank, .cause = cause, .own_s = Median(own), .others_s = Median(others)};
  const double step_s = Median(steps);
  const double cost_s = cause == kCompute ? slow.own_s - std::max(pace_s, slow.others_s)
                                          : CostOfData(slow.own_s - slow.others_s, step_s, pace_s);
  slow.share = std::clamp(cost_s / step_s, 0.0, 1.0);
  return slow;
}

}  // namespace dalle2
