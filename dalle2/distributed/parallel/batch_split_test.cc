#include "dalle2/distributed/parallel/batch_split.h"

#include "dalle2/distributed/parallel/tree_sum.h"
#include "gmock/gmock.h"

namespace dalle2 {
namespace {

using ::testing::Each;
using ::testing::ElementsAre;

// Each sample must be in one micro-batch of one rank, in the row that holds its slot, and all ranks must run equally
// many micro-batches.
void ExpectEachSampleOnce(const std::vector<BatchShare>& shares) {
  std::vector<int> uses(shares[0].global_batch);
  for (const BatchShare& share : shares) {
    ASSERT_EQ(share.micro_batches.size(), shares[0].micro_batches.size());
    ASSERT_FALSE(share.micro_batches[0].is_filler);
    const std::vector<int64_t> slots = share.Slots();
    ASSERT_TRUE(std::ranges::is_sorted(slots));
    for (const SampleRange& range : share.micro_batches) {
      for (int64_t i = 0; i < range.samples; ++i) {
        ASSERT_EQ(slots.at(range.first_row + i), range.first_slot + i);
        if (!range.is_filler) ++uses.at(range.first_slot + i);
      }
    }
  }
  EXPECT_THAT(uses, Each(1));
}

std::vector<BatchShare> InSubtrees(const BatchSizes& sizes, bool in_three_rounds) {
  std::vector<BatchShare> shares(sizes.ranks);
  for (int rank = 0; rank < sizes.ranks; ++rank) shares[rank] = ShareInSubtrees(sizes, rank, in_three_rounds);
  return shares;
}

// As the ranks add them, where micro-batch i has one sample and the gradient `gradients[i]`.
at::Tensor SumOnRanks(const at::Tensor& gradients, int ranks, bool in_three_rounds) {
  const std::vector<BatchShare> shares = InSubtrees({gradients.size(0), 1, ranks}, in_three_rounds);
  TreeSum total;
  for (int done = 0; const TreeRound& round : shares[0].rounds) {
    Tensors subtrees;
    for (const int64_t rank : round.ranks) {
      TreeSum own;
      for (const SampleRange& range : std::span(shares[rank].micro_batches).subspan(done, round.micro_batches)) {
        if (!range.is_filler) own.Add(gradients.narrow(0, range.first_slot, 1).clone(), 1);
      }
      subtrees.push_back(own.Take());
    }
    total.Add(at::stack(subtrees), round.micro_batches);
    done += round.micro_batches;
  }
  return total.Take();
}

TEST(BatchSplitTest, RangesDifferByAtMostOneSample) {
  for (int ranks = 1; ranks <= 17; ++ranks) {
    for (const int micro_batch : {1, 2, 5, 17}) {
      std::vector<BatchShare> shares(ranks);
      for (int rank = 0; rank < ranks; ++rank) {
        shares[rank] = ShareInRanges({17, micro_batch, ranks}, rank);
        EXPECT_THAT(shares[0].samples() - shares[rank].samples(), testing::AnyOf(0, 1));
      }
      ExpectEachSampleOnce(shares);
    }
  }
}

TEST(BatchSplitTest, SubtreesHoldEachSampleOnceInThreeRoundsWithFewFillers) {
  for (const int micro_batches : {1, 2, 3, 7, 8, 30, 64, 113, 256, 450}) {
    for (int ranks = 1; ranks <= std::min(micro_batches, 33); ++ranks) {
      // The last micro-batch is short.
      const BatchSizes sizes = {3 * micro_batches - 1, 3, ranks};
      ExpectEachSampleOnce(InSubtrees(sizes, /*in_three_rounds=*/false));
      const std::vector<BatchShare> shares = InSubtrees(sizes, /*in_three_rounds=*/true);
      ExpectEachSampleOnce(shares);
      EXPECT_LE(shares[0].rounds.size(), 3);
      const size_t fewest = (micro_batches + ranks - 1) / ranks;
      EXPECT_LE(shares[0].micro_batches.size(), fewest < 15 ? fewest : fewest * 8 / 7);
    }
  }
}

TEST(BatchSplitTest, WithOneMicroBatchARoundAPowerOfTwoOfRanksHaveOneRangeEach) {
  EXPECT_THAT(ShareInSubtrees({16, 1, 4}, 2, /*in_three_rounds=*/false).Slots(), ElementsAre(8, 9, 10, 11));
}

TEST(BatchSplitTest, TheSumHasTheSameBitsOnAnyRanks) {
  for (const int micro_batches : {3, 7, 12, 23, 45}) {
    const at::Tensor gradients = (at::arange(micro_batches * 64.0) * 0.7).sin().view({micro_batches, -1});
    const at::Tensor alone = SumOnRanks(gradients, 1, /*in_three_rounds=*/false);
    EXPECT_TRUE(at::allclose(alone.to(at::kDouble), gradients.to(at::kDouble).sum(0), 0, 1e-5));
    for (int ranks = 2; ranks <= micro_batches; ++ranks) {
      for (const bool in_three_rounds : {false, true})
        EXPECT_TRUE(SumOnRanks(gradients, ranks, in_three_rounds).equal(alone)) << micro_batches << " on " << ranks;
    }
  }
}

// Stored runs were summed like this: the second half of the micro-batches is added to the first, again and again.
TEST(BatchSplitTest, APowerOfTwoOfMicroBatchesIsSummedByHalves) {
  const at::Tensor gradients = (at::arange(32 * 64.0) * 0.7).sin().view({32, -1});
  at::Tensor rows = gradients;
  while (rows.size(0) > 1) rows = rows.chunk(2)[0] + rows.chunk(2)[1];
  ASSERT_FALSE(rows[0].equal(gradients.cumsum(0)[-1])) << "The order must matter.";
  for (int ranks = 1; ranks <= 32; ++ranks)
    EXPECT_TRUE(SumOnRanks(gradients, ranks, /*in_three_rounds=*/true).equal(rows[0])) << ranks;
}

}  // namespace
}  // namespace dalle2
