// Whole runs with the GPU's kernels, whose source runs on the host.

#include "dalle2/distributed/kernel_choice.h"
#include "dalle2/kernels/gpu/device/kernels.h"
#include "dalle2/kernels/gpu/host_gpu.h"
#include "dalle2/kernels/self_check.h"
#include "dalle2/testing/status.h"
#include "dalle2/tests/runs.h"
#include "dalle2/tests/same_step.h"
#include "dalle2/tests/thread_ranks.h"

namespace dalle2 {
namespace {

using ::testing::Contains;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;
using ::testing::Key;

TEST(SelfCheckTest, PassesAndRunsEveryKernel) {
  const gpu::HostGpu host;
  EXPECT_THAT(CheckKernels(at::kCPU, at::kBFloat16), IsEmpty());
  EXPECT_THAT(CheckKernels(at::kCPU, at::kHalf), IsEmpty());
#define DALLE2_EXPECT_LAUNCHED(Kernel) EXPECT_THAT(host.launches(), Contains(Key("dalle2_" #Kernel)));
  DALLE2_FOR_EACH_KERNEL(DALLE2_EXPECT_LAUNCHED)
#undef DALLE2_EXPECT_LAUNCHED
}

TEST(SelfCheckTest, FindsEachBrokenKernel) {
  const std::map<std::string, gpu::Kernel> users = {
      {"AdamWStep", gpu::kAdamW},
      {"CopySpans", gpu::kCopy},
      {"CrossEntropyBackward", gpu::kCrossEntropy},
      {"CrossEntropyForward", gpu::kCrossEntropy},
      {"Dropout", gpu::kDropout},
      {"GatedBackward", gpu::kGated},
      {"GatedForward", gpu::kGated},
      {"GroupNormBackward", gpu::kGroupNorm},
      {"GroupNormForward", gpu::kGroupNorm},
      {"Noise", gpu::kNoise},
      {"Rotary", gpu::kRotary},
      {"RowNormBackward", gpu::kLayerNorm},
      {"RowNormForward", gpu::kUnitNorm},
      {"SoftmaxBackward", gpu::kSoftmax},
      {"SoftmaxForward", gpu::kSoftmax},
      {"SumRows", gpu::kGroupNorm},
      {"TokenShift", gpu::kTokenShift},
  };
  for (const auto& [symbol, kernel] : users) {
    gpu::HostGpu host;
    host.Break("dalle2_" + symbol);
    EXPECT_THAT(FaultOf(kernel, at::kCPU, at::kFloat), HasSubstr("differs from its plain form")) << symbol;
  }
}

TEST(SelfCheckTest, AKernelThatCannotBeLaunchedIsNamed) {
  const gpu::HostGpu host;
  gpu::LauncherOf(at::kCPU) = [](const char* symbol, const gpu::Grid&, const void*) {
    TORCH_CHECK(false, "no image of ", symbol, "\nA second line.");
  };
  EXPECT_EQ(FaultOf(gpu::kRotary, at::kCPU, at::kFloat), "could not run (no image of dalle2_Rotary)");
}

TEST(SelfCheckTest, AJobNamesABrokenKernelAndStopsUsingItAlone) {
  gpu::HostGpu host;
  host.Break("dalle2_GatedBackward");
  EXPECT_THAT(ChooseKernels(*GroupOfOne(), TrainConfig::unchecked, at::kCPU, at::kFloat), IsEmpty());
  EXPECT_THAT(host.launches(), IsEmpty());
  EXPECT_THAT(ChooseKernels(*GroupOfOne(), TrainConfig::checked, at::kCPU, at::kFloat),
              ElementsAre(HasSubstr("rank 0, the GPU kernel for gated activation differs from its plain form")));
  for (int kernel = 0; kernel < gpu::kKernelCount; ++kernel)
    EXPECT_EQ(gpu::Uses(static_cast<gpu::Kernel>(kernel), at::Device(at::kCPU)), kernel != gpu::kGated);
}

class GpuKernelsTest : public RunTest, public testing::WithParamInterface<const char*> {
 protected:
  GpuKernelsTest() : RunTest(GetParam()) {}

  absl::Status TrainHere(const std::string& run, const Arguments& more) const {
    const Arguments brief = {"--max_steps=3", "grid.pictures=0", "validation.samples=0"};
    return TrainOnThreads(root / "tiny.textproto", root / run, KeepEveryStep() + brief + more);
  }
};

TEST_P(GpuKernelsTest, TakeTheCpusStep) {
  ASSERT_OK(TrainHere("cpu", {}));
  CopyRun(root / "cpu", root / "gpu", 2);
  const gpu::HostGpu host;
  ASSERT_OK(TrainHere("gpu", {"--max_steps=3"}));
  EXPECT_EQ(host.launches().at("dalle2_AdamWStep"), 1);
  EXPECT_TRUE(SameStep(root / "gpu", root / "cpu", 3, /*metric_tolerance=*/1e-4));
}

// The optimizer writes the 16-bit weights on one rank. After a resume, or under ZeRO, they are made from the masters.
TEST_P(GpuKernelsTest, InBf16ResumeBitForBitOnOtherLayouts) {
  const Arguments options = {"train.precision=bf16", "train.bitwise=true", "train.micro_batch_size=3"};
  ASSERT_OK(TrainHere("cpu", options + Arguments{"--max_steps=1"}));
  const gpu::HostGpu host;
  ASSERT_OK(TrainHere("whole", options));
  EXPECT_NEAR(Metric(root / "whole").at(1), Metric(root / "cpu").at(1), 0.02 * Metric(root / "cpu").at(1));

  std::vector<Arguments> layouts = {{"--nproc=2", "parallel.zero_stage=3", "parallel.recompute=true"}};
  if (GetsEveryLayout(GetParam())) {
    layouts.emplace_back();
    layouts.push_back({"--nproc=2", "parallel.zero_stage=1"});
    layouts.push_back({"--nproc=2", "parallel.zero_stage=2"});
  }
  for (size_t i = 0; i < layouts.size(); ++i) {
    const std::string run = absl::StrCat("layout", i);
    CopyRun(root / "whole", root / run, 1);
    ASSERT_OK(TrainHere(run, options + layouts[i]));
    EXPECT_TRUE(SameBits(SavedState(root / run), SavedState(root / "whole"))) << run;
  }
}

INSTANTIATE_TEST_SUITE_P(Each, GpuKernelsTest, testing::ValuesIn(kFamilies));

class DecoderKernelsTest : public RunTest {};

// Validation trades the EMA's weights in and out, and an offloaded optimizer runs on the host.
TEST_F(DecoderKernelsTest, The16BitWeightsAreThoseThatAutocastWouldMake) {
  const Arguments options = {"--max_steps=4",   "train.precision=bf16",    "validation.every_steps=2",
                             "grid.pictures=0", "ema.update_after_step=0", "ema.update_every=1"};
  const gpu::HostGpu host;
  const std::map<std::string, Arguments> layouts = {
      {"plain", {}},
      {"offload", {"parallel.offload=cpu", "parallel.zero_stage=1"}},
      {"pipeline", {"--nproc=2", "parallel.pipeline_stages=2"}},
  };
  for (const auto& [layout, overrides] : layouts) {
    for (const bool casts : {false, true}) {
      gpu::EnableOnly(gpu::KernelSet().set(gpu::kCopy, casts).set(gpu::kAdamW));
      ASSERT_OK(TrainOnThreads(root / "tiny.textproto", root / absl::StrCat(layout, casts), options + overrides));
    }
    for (const char* name : {"loss", "val_loss", "val_loss_ema"})
      EXPECT_EQ(Metric(root / (layout + "1"), name), Metric(root / (layout + "0"), name)) << layout << " " << name;
  }
}

}  // namespace
}  // namespace dalle2
