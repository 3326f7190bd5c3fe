#include "dalle2/data/loader/schedule.h"

#include "gmock/gmock.h"

namespace dalle2 {
namespace {

TEST(ScheduleTest, CountsTheSlotsOfEachLane) {
  for (const auto& [batch, lanes] : {std::pair{12, 8}, {6, 32}, {7, 3}, {8, 8}, {1, 1}}) {
    std::vector<int64_t> taken(lanes);
    for (int64_t samples = 0; samples < 500; ++samples) {
      int64_t before = 0;
      for (int lane = 0; lane <= lanes; before += lane < lanes ? taken[lane] : 0, ++lane)
        ASSERT_EQ(SamplesBeforeLane(lane, samples, batch, lanes), before) << batch << " " << lanes << " " << samples;
      ++taken[LaneOfSlot(samples % batch, samples / batch, batch, lanes)];
    }
  }
}

TEST(ScheduleTest, ByDefaultNoLaneFeedsOverTwoOfUpTo512Ranks) {
  for (const int64_t batch : {1, 6, 37, 64, 96, 256, 480, 509, 960, 1000, 1024, 2560, 4096}) {
    const int lanes = UsualLanes(batch);
    for (int ranks = 1; ranks <= 512; ++ranks) {
      if (batch % ranks != 0) continue;
      std::vector<std::pair<int64_t, int64_t>> readers(lanes, {INT64_MAX, -1});
      // A lane's slots move steadily with the batch's number, so the first and the last batch of a round show them all.
      for (int64_t slot = 0; slot < batch; ++slot) {
        for (const int number : {0, lanes - 1}) {
          auto& [first, last] = readers[LaneOfSlot(slot, number, batch, lanes)];
          first = std::min(first, slot / (batch / ranks));
          last = std::max(last, slot / (batch / ranks));
        }
      }
      for (const auto& [first, last] : readers) ASSERT_TRUE(last < 0 || last - first < 2) << batch << " on " << ranks;
    }
  }
  EXPECT_THAT((std::vector{UsualLanes(8), UsualLanes(256), UsualLanes(4096)}), testing::ElementsAre(32, 128, 256));
}

TEST(ScheduleTest, SaysHowMuchAnEpochOfUncountedShardsMisses) {
  const LanePlan plan = {.shards = std::vector<Shard>(2), .lanes = 2, .shuffle = false};
  EXPECT_DOUBLE_EQ(ShareMissedInAnEpoch(plan, {5, 5}), 0);
  // Each lane gives 5 samples, so the long shard keeps 4 of its 9.
  EXPECT_DOUBLE_EQ(ShareMissedInAnEpoch(plan, {9, 1}), 0.4);
}

}  // namespace
}  // namespace dalle2
