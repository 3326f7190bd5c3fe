// The decisions of StepWatch and of the watchdog, on made-up times. ci/slow_device has the real clocks.
#include <random>

#include "dalle2/config/fields.h"
#include "dalle2/distributed/comm/pulse.h"
#include "dalle2/distributed/comm/watchdog.h"
#include "dalle2/testing/files.h"
#include "dalle2/testing/status.h"
#include "dalle2/training/slow_ranks.h"
#include "dalle2/training/step_limit.h"

namespace dalle2 {
namespace {

using testing::ElementsAre;
using testing::IsEmpty;

Config ConfigOf(const std::vector<std::string>& overrides) {
  Config config;
  CHECK_EQ(ApplyOverrides(overrides, config), absl::OkStatus());
  return config;
}

std::pair<double, std::string> LimitOf(const std::vector<std::string>& overrides, double first_s,
                                       const std::vector<double>& rounds) {
  const Config config = ConfigOf(overrides);
  StepLimiter limiter(config);
  limiter.AddFirstStep(first_s);
  for (const double seconds : rounds) limiter.AddRound(seconds);
  return {absl::ToDoubleSeconds(limiter.limit().time), limiter.limit().key};
}

TEST(StepLimitTest, FollowsTheLongestRecentStepAboveAFloor) {
  EXPECT_THAT(LimitOf({}, 1, {0.5}), testing::Pair(60, "watchdog.min_timeout_s"));
  EXPECT_THAT(LimitOf({}, 1, {8, 12, 9}), testing::Pair(120, "watchdog.timeout_steps"));
  EXPECT_EQ(LimitOf({}, 45, {0.5}).first, 90);
  std::vector<double> rounds(100, 7);
  rounds[3] = 50;
  EXPECT_EQ(LimitOf({}, 1, rounds).first, 70);
}

TEST(StepLimitTest, StaysFlatUntilAStepIsMeasuredOrIfTheConfigSaysSo) {
  EXPECT_EQ(LimitOf({}, 1, {}).first, INFINITY);
  EXPECT_EQ(LimitOf({"parallel.timeout_s=600"}, 1, {1}).first, INFINITY);
  EXPECT_EQ(LimitOf({"parallel.offload=disk"}, 1, {1}).first, INFINITY);
  EXPECT_EQ(LimitOf({"parallel.timeout_s=3600", "watchdog.min_timeout_s=20"}, 1, {1}).first, 20);
  EXPECT_THAT(CheckWatchdog(ConfigOf({"watchdog.min_timeout_s=601"})), IsBadInput("Raise parallel.timeout_s"));
  EXPECT_OK(CheckWatchdog(ConfigOf({"parallel.timeout_s=8"})));
}

TEST(BlameTest, ARankThatIsStuckInAStepComesBeforeOneThatLoadsData) {
  using enum Activity::State;
  const std::vector<Pulse> pulses = {Pulse::Parse(Pulse{9, 5, kElsewhere, false, false}.Print()),
                                     Pulse::Parse(Pulse{9, 5, kWaiting, true, true}.Print()),
                                     Pulse::Parse(Pulse{9, 5, kElsewhere, true, true}.Print())};
  const Blame blame = Blame::Parse(BlameAmongLiving({"a", "b", "c"}, pulses).Print());
  EXPECT_EQ(blame.text, "rank 2 on c is alive, but stuck in a step.");
  EXPECT_EQ(blame.kind, FaultKind::kHang);
  EXPECT_THAT(blame.culprits, ElementsAre(2));
}

TEST(ActivityTest, AWaitForOtherRanksIsPartOfAStepAndNotOfItsComputing) {
  Activity activity;
  activity.Step(at::kCPU, /*shares_cores=*/false, [&] {
    EXPECT_TRUE(activity.Poll().in_step);
    absl::SleepFor(absl::Milliseconds(10));
    activity.WaitOnHost([&] {
      EXPECT_EQ(activity.Poll().state, Activity::State::kWaiting);
      absl::SleepFor(absl::Milliseconds(30));
    });
  });
  EXPECT_FALSE(activity.Poll().in_step);
  const std::vector<Activity::StepTime> times = activity.TakeStepTimes();
  ASSERT_EQ(times.size(), 1);
  EXPECT_GE(times[0].compute_s, 0.01);
  EXPECT_GE(times[0].seconds - times[0].compute_s, 0.03);
}

void HangAlone(const Path& run) {
  SetFaultFolder(run);
  const auto activity = std::make_shared<Activity>();
  activity->set_limit({absl::Milliseconds(100), "this.key"});
  const Watchdog watchdog(World(), {"n1"}, std::chrono::seconds(600), activity);
  // The limit does not hold outside a step.
  absl::SleepFor(absl::Milliseconds(400));
  SetFaultStep(7);
  activity->Step(at::kCPU, /*shares_cores=*/false, [] { absl::SleepFor(absl::Minutes(1)); });
}

TEST(WatchdogDeathTest, ALoneRankThatHangsInAStepRecordsItAndExits) {
  const Path run = NewFolder();
  EXPECT_EXIT(HangAlone(run), testing::ExitedWithCode(1), "rank 0 on n1 is alive, but stuck in a step.*raise this.key");
  const std::vector<Fault> faults = ReadFaults(run);
  ASSERT_EQ(faults.size(), 1);
  EXPECT_EQ(faults[0].kind, FaultKind::kHang);
  EXPECT_EQ(faults[0].step, 7);
}

// Those that are named in `count` rounds of 10 steps. Each time has log-normal noise of that deviation.
std::vector<SlowRank> Named(SlowRanks& finder, const std::vector<RankTimes>& ranks, double step_s, int count,
                            double noise = 0) {
  std::mt19937 random(ranks.size());
  std::normal_distribution<double> normal;
  std::vector<SlowRank> named;
  for (int i = 0; i < count; ++i) {
    TimedRound round = {10, step_s, ranks};
    for (RankTimes& times : round.ranks) times.compute_s *= std::exp(noise * normal(random));
    std::ranges::copy(finder.Add(round).named, std::back_inserter(named));
  }
  return named;
}

std::vector<int> NamedRanks(const std::vector<RankTimes>& ranks, double step_s, int count = 30, double noise = 0) {
  SlowRanks finder(1.25);
  std::vector<int> named;
  for (const SlowRank& slow : Named(finder, ranks, step_s, count, noise)) named.push_back(slow.rank);
  return named;
}

TEST(SlowRanksTest, ARankThatIsSlowedByHalfIsNamedOnceAndNoiseNamesNobody) {
  for (const int count : {2, 3, 4, 7, 16}) {
    std::vector<RankTimes> ranks(count, {.compute_s = 1});
    EXPECT_THAT(NamedRanks(ranks, 1.6, 2000, /*noise=*/0.15), IsEmpty()) << count;
    ranks[1].compute_s = 1.5;
    EXPECT_THAT(NamedRanks(ranks, 1.6, 30, /*noise=*/0.08), ElementsAre(1)) << count;
  }
}

TEST(SlowRanksTest, ABurstNamesNobody) {
  SlowRanks finder(1.25);
  for (int burst = 0; burst < 5; ++burst) {
    EXPECT_THAT(Named(finder, {{1}, {1}}, 1, 2), IsEmpty());
    EXPECT_THAT(Named(finder, {{1}, {20}}, 20, 8), IsEmpty());
  }
}

TEST(SlowRanksTest, AddsUpTheCostUntilTheRankRecovers) {
  SlowRanks finder(1.25);
  const std::vector<SlowRank> named = Named(finder, {{1}, {1}, {1.5}}, 2, 25);
  ASSERT_EQ(named.size(), 1);
  EXPECT_DOUBLE_EQ(named[0].share, 0.25);
  Named(finder, {{1}, {1}, {1}}, 1.5, 6);
  const std::vector<SlowRank> recovered = finder.Add({10, 1.5, {{1}, {1}, {1}}}).recovered;
  ASSERT_EQ(recovered.size(), 1);
  EXPECT_NEAR(recovered[0].lost_s, 250 * 0.5, 1e-9);
  EXPECT_THAT(finder.slow(), IsEmpty());
}

TEST(SlowRanksTest, ComparesWithinAStageAndAllowsForLargerShares) {
  EXPECT_THAT(NamedRanks({{1, 0, 0}, {1, 0, 0}, {2, 0, 1}, {2, 0, 1}, {5, 0, 2}}, 6), IsEmpty());
  EXPECT_THAT(NamedRanks({{2, 0, 0, 2}, {1, 0, 0, 1}, {1, 0, 0, 1}}, 2), IsEmpty());
  EXPECT_THAT(NamedRanks({{1, 0, 0, 2}, {1, 0, 0, 1}}, 1), IsEmpty());
  EXPECT_THAT(NamedRanks({{1.5}, {1.5}, {1}, {1}}, 2), ElementsAre(0, 1));
  // The other stage takes longer anyway, so this costs nothing.
  SlowRanks finder(1.25);
  const std::vector<SlowRank> named = Named(finder, {{1, 0, 0}, {1.5, 0, 0}, {2, 0, 1}, {2, 0, 1}}, 3, 10);
  ASSERT_EQ(named.size(), 1);
  EXPECT_EQ(named[0].share, 0);
}

TEST(SlowRanksTest, ARankThatWaitsForDataIsNamedOnlyIfThatHoldsTheJobUp) {
  SlowRanks finder(1.25);
  const std::vector<SlowRank> named = Named(finder, {{1, 0.1}, {1, 0.9}, {1, 0.1}}, 2, 10);
  ASSERT_EQ(named.size(), 1);
  EXPECT_EQ(named[0].cause, SlowRank::Cause::kData);
  EXPECT_DOUBLE_EQ(named[0].share, 0.4);
  // The GPU computes while the host waits.
  EXPECT_THAT(NamedRanks({{1, 0}, {1, 0.9}}, 1.05), IsEmpty());
  EXPECT_THAT(NamedRanks({{1, 3}, {1, 3}}, 4), IsEmpty());
}

}  // namespace
}  // namespace dalle2
