// What only a real GPU can show: that its results are the CPU's, and that it repeats them. These tests are tagged
// `gpu`, and fail on a machine without one:
//
//   tools/bazel test --config=cuda --config=gpu //...

#include "dalle2/distributed/job.h"
#include "dalle2/distributed/parallel/state_memory.h"
#include "dalle2/kernels/self_check.h"
#include "dalle2/testing/status.h"
#include "dalle2/tests/runs.h"

namespace dalle2 {
namespace {

TEST(GpuTest, CopiesHaveArrivedWhenTheyAreRead) {
  ASSERT_OK_AND_ASSIGN(const DeviceChoice choice, ChooseDevice(TrainConfig::cuda, 0, Host::Real()));
  const at::Tensor values = at::arange(1 << 22, at::kFloat);
  const at::Tensor square = at::ones({4096, 4096}, choice.device);
  for (int round = 1; round <= 4; ++round) {
    at::mm(square, square);  // So that the GPU is behind the host.
    const at::Tensor result = ToDevice(values, choice.device) * round;
    const at::Tensor copied = round % 2 == 0 ? ToDevice(result, at::kCPU) : Download(result).Wait();
    EXPECT_TRUE(at::equal(copied, values * round)) << round;
  }
}

TEST(GpuTest, EachKernelAgreesWithItsPlainForm) {
  ASSERT_OK_AND_ASSIGN(const DeviceChoice choice, ChooseDevice(TrainConfig::cuda, 0, Host::Real()));
  EXPECT_THAT(CheckKernels(choice.device, at::kHalf), testing::IsEmpty());
  if (choice.gpu->capability >= 80) EXPECT_THAT(CheckKernels(choice.device, at::kBFloat16), testing::IsEmpty());
}

class GpuFamilyTest : public RunTest, public testing::WithParamInterface<const char*> {
 protected:
  GpuFamilyTest() : RunTest(GetParam()) {}
};

TEST_P(GpuFamilyTest, FollowsTheCpuInEachMode) {
  ASSERT_THAT(Train("cpu", {"train.device=cpu", "checkpoint.every_steps=10"}), Ends(0, ""));
  for (const auto& [mode, tolerance] : {std::pair{"train.deterministic=true", 1e-3},
                                        {"train.deterministic=false", 1e-3},
                                        {"train.kernels=plain", 1e-3},
                                        {"parallel.offload=cpu", 1e-3},
                                        {"parallel.offload=disk", 1e-3},
                                        {"train.precision=amp", 0.05}}) {
    CopyRun(root / "cpu", root / mode, 10);
    ASSERT_THAT(Train(mode, {"train.device=cuda", "train.tf32=false", mode}), Ends(0, "Resuming"));
    // The first loss checks the forward pass, and the second the update between them.
    for (const int step : {11, 12}) {
      const double expected = Metric(root / "cpu").at(step);
      EXPECT_NEAR(Metric(root / mode).at(step), expected, tolerance * expected) << mode << ", step " << step;
    }
  }
}

TEST_P(GpuFamilyTest, ResumesBitForBit) {
  const Arguments options = {"train.device=cuda", "train.precision=amp"};
  ASSERT_THAT(Train("whole", options), Ends(0, ""));
  ASSERT_THAT(Train("resumed", options + Arguments{"--max_steps=5"}), Ends(0, ""));
  ASSERT_THAT(Train("resumed", options), Ends(0, "Resuming"));
  EXPECT_EQ(Metric(root / "resumed"), Metric(root / "whole"));
  EXPECT_TRUE(SameBits(SavedState(root / "resumed"), SavedState(root / "whole")));
}

INSTANTIATE_TEST_SUITE_P(Each, GpuFamilyTest, testing::ValuesIn(kFamilies));

}  // namespace
}  // namespace dalle2
