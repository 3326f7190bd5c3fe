#include "dalle2/distributed/parallel/pipeline.h"

#include <deque>

#include "gmock/gmock.h"
#include "gtest/gtest.h"

namespace dalle2 {
namespace {

using enum Action::Kind;

// Each exchange blocks until the neighbour is at its mirror image, which is the strictest that a back end can be.
TEST(ScheduleTest, NeverBlocksAndHoldsFewMicroBatches) {
  for (int stages = 1; stages <= 6; ++stages) {
    for (int count = 1; count <= 9; ++count) {
      std::vector<std::deque<Action>> left(stages);
      for (int s = 0; s < stages; ++s) std::ranges::copy(Schedule(s, stages, count), std::back_inserter(left[s]));
      std::vector<int> forwards(stages);
      std::vector<int> backwards(stages);
      for (int round = 0; round < 1000; ++round) {
        const int s = round % stages;
        if (left[s].empty()) continue;
        const Action action = left[s].front();
        if (action.kind == kForward) {
          ASSERT_EQ(action.micro_batch, forwards[s]++);
          ASSERT_TRUE(s == 0 || forwards[s] <= forwards[s - 1]);
          ASSERT_LE(forwards[s] - backwards[s], stages - s);
        } else if (action.kind == kBackward) {
          ASSERT_EQ(action.micro_batch, backwards[s]++);
          ASSERT_LE(backwards[s], s + 1 == stages ? forwards[s] : backwards[s + 1]);
        } else if (action.kind == kExchangeWithNext && left[s + 1].front().kind == kExchangeWithPrevious) {
          ASSERT_EQ(std::pair(action.micro_batch, action.receives),
                    std::pair(left[s + 1].front().receives, left[s + 1].front().micro_batch));
          left[s + 1].pop_front();
        } else {
          continue;
        }
        left[s].pop_front();
      }
      EXPECT_THAT(backwards, testing::Each(count)) << stages << " stages";
      EXPECT_THAT(left, testing::Each(testing::IsEmpty()));
    }
  }
}

TEST(BalanceTest, TheLargestStageIsAsSmallAsCanBe) {
  const auto ends = [](const std::vector<double>& costs, int stages) {
    std::vector<size_t> found;
    std::ranges::transform(BalanceStages(costs, stages), std::back_inserter(found), &BlockRange::end);
    return found;
  };
  EXPECT_THAT(ends({1, 2, 3, 4, 5, 6, 7, 8, 9}, 3), testing::ElementsAre(5, 7, 9));
  EXPECT_THAT(ends({100, 0, 0}, 3), testing::ElementsAre(1, 2, 3));
}

}  // namespace
}  // namespace dalle2
