#include "dalle2/base/rng.h"

#include <cmath>

#include "gtest/gtest.h"

namespace dalle2 {
namespace {

TEST(RngTest, MatchesThePublishedPhiloxVector) {
  // Random123's known answer for a zero key and counter.
  const std::vector<uint32_t> words = {0x6627e8d5, 0xe169c58d, 0xbc57ac4c, 0x9b00dbd8};
  const at::Tensor drawn = Rng(0).Uniform({4});
  for (int i = 0; i < 4; ++i) EXPECT_EQ(drawn[0][i].item<float>(), static_cast<float>(words[i] >> 8) / (1 << 24));
}

TEST(RngTest, ASampleDrawsTheSameInAnyBatch) {
  const Rng rng = Rng(7).Fork("noise");
  const at::Tensor whole = rng.ForSamples(10, 6).Normal({3, 7001});
  EXPECT_TRUE(at::equal(whole.slice(0, 2, 5), rng.ForSamples(12, 3).Normal({3, 7001})));
  EXPECT_TRUE(at::equal(rng.ForSamples(10, 6).Integers(1000).slice(0, 5), rng.ForSamples(15, 1).Integers(1000)));
}

TEST(RngTest, ThreadsChangeNoNumber) {
  const Rng rng = Rng(7).ForSamples(0, 5);
  at::set_num_threads(3);
  const at::Tensor on_three = rng.Uniform({40000});
  at::set_num_threads(1);
  EXPECT_TRUE(at::equal(on_three, rng.Uniform({40000})));
}

TEST(RngTest, SamplesPurposesAndChunksAreUncorrelated) {
  const at::Tensor a = Rng(1).Fork("a").ForSamples(0, 2).Normal({32768});
  const at::Tensor b = Rng(1).Fork("b").Normal({32768});
  EXPECT_NEAR((a[0] * a[1]).mean().item<float>(), 0, 0.03);
  EXPECT_NEAR((a[0] * b[0]).mean().item<float>(), 0, 0.03);
  EXPECT_NEAR((b[0].slice(0, 0, 16384) * b[0].slice(0, 16384)).mean().item<float>(), 0, 0.03);
}

TEST(RngTest, NormalFollowsTheGaussianDistribution) {
  const at::Tensor x = Rng(3).Normal({200000});
  for (const double z : {-3.0, -1.0, 0.0, 0.5, 2.0}) {
    EXPECT_NEAR((x < z).to(at::kDouble).mean().item<double>(), 0.5 * std::erfc(-z / std::sqrt(2.0)), 0.004);
  }
}

TEST(RngTest, IntegersAndCoinsHaveTheirFrequencies) {
  const Rng rng = Rng(5).ForSamples(0, 50000);
  EXPECT_TRUE(at::allclose(at::bincount(rng.Integers(5)) / 50000.0, at::full({5}, 0.2), 0, 0.01));
  EXPECT_NEAR(rng.Bernoulli(0.1).sum().item<double>() / 50000, 0.1, 0.005);
  int heads = 0;
  for (int64_t step = 0; step < 10000; ++step) heads += rng.Fork(step).SharedCoin(0.5) ? 1 : 0;
  EXPECT_NEAR(heads, 5000, 200);
}

TEST(RngTest, DropoutMasksHaveTheirShareAndAreIndependent) {
  const at::Tensor ones = at::ones({64, 4096});
  const at::Tensor kept = Rng(1).WithDropout().ForSamples(0, 64).Dropout(ones, 0.25);
  EXPECT_NEAR(kept.mean().item<double>(), 1, 0.005);
  const at::Tensor lost = (kept == 0).to(at::kFloat);
  EXPECT_NEAR(lost.mean().item<double>(), 0.25, 0.004);
  for (const int64_t dim : {0, 1}) EXPECT_NEAR((lost * lost.roll(1, dim)).mean().item<double>(), 0.0625, 0.002);
}

}  // namespace
}  // namespace dalle2
