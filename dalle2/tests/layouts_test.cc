// Every layout gives the run of plain autograd, and any one resumes on any other.

#include "absl/strings/str_join.h"
#include "dalle2/config/fields.h"
#include "dalle2/testing/files.h"
#include "dalle2/testing/recording.h"
#include "dalle2/testing/status.h"
#include "dalle2/tests/plain_trainer.h"
#include "dalle2/tests/runs.h"
#include "dalle2/tests/same_step.h"
#include "dalle2/tests/thread_ranks.h"

namespace dalle2 {
namespace {

using ::testing::AllOf;

constexpr int kSteps = PlainTrainer::kSteps;

// Between them these shard, recompute, offload and pipeline.
std::vector<Arguments> FewLayouts(int ranks, std::string_view family) {
  if (ranks == 5 && family == "clip") return {{"parallel.zero_stage=3", "train.micro_batch_size=2"}};
  if (ranks == 2)
    return {{"parallel.zero_stage=3", "parallel.recompute=true", "parallel.offload=disk", "train.micro_batch_size=1"}};
  if (ranks == 3) return {{"parallel.pipeline_stages=3", "train.micro_batch_size=4"}};
  return {};
}

// Those for this number of ranks. Three ranks have uneven shards, and four combine two kinds of parallelism.
std::vector<Arguments> Layouts(int ranks) {
  const Arguments zero_0 = {"parallel.zero_stage=0"};
  const Arguments zero_1 = {"parallel.zero_stage=1"};
  const Arguments zero_2 = {"parallel.zero_stage=2",
                            ranks == 3 ? "train.micro_batch_size=1" : "train.micro_batch_size=4"};
  const Arguments zero_3 = {"parallel.zero_stage=3"};
  const Arguments on_cpu = {"parallel.zero_stage=1", "parallel.offload=cpu"};
  const Arguments on_disk = {"parallel.zero_stage=3", "parallel.recompute=true", "parallel.offload=disk",
                             "train.micro_batch_size=3"};
  if (ranks == 1) return {zero_0, zero_2, on_cpu, on_disk};
  if (ranks == 2)
    return {
        zero_0, zero_1, zero_2, zero_3, on_cpu, on_disk, {"parallel.pipeline_stages=2", "train.micro_batch_size=4"}};
  if (ranks == 3) return {on_cpu, zero_2, on_disk, {"parallel.pipeline_stages=3", "parallel.recompute=true"}};
  if (ranks == 4)
    return {{"parallel.zero_stage=3", "parallel.shard_ranks=2", "train.micro_batch_size=2"},
            {"parallel.pipeline_stages=2", "parallel.zero_stage=1"}};
  // Five ranks do not divide the batch, and three of them run a filler.
  return {{"parallel.zero_stage=0", "train.micro_batch_size=2"}, {"parallel.zero_stage=3", "train.micro_batch_size=2"}};
}

class LayoutTest : public RunTest, public testing::WithParamInterface<const char*> {
 protected:
  LayoutTest() : RunTest(GetParam()) {}
};

TEST_P(LayoutTest, EachStepEqualsPlainAutograd) {
  const Arguments overrides = PlainTrainer::Overrides();
  Config config;
  ASSERT_OK(ParseText(Contents(root / "tiny.textproto"), "", config));
  ASSERT_OK(ApplyOverrides(overrides, config));
  const PlainTrainer plain(config);
  for (int ranks = 1; ranks <= 5; ++ranks) {
    const bool gets_all = GetsEveryLayout(GetParam()) || GetParam() == std::string_view("dit");
    for (const Arguments& layout : gets_all ? Layouts(ranks) : FewLayouts(ranks, GetParam())) {
      SCOPED_TRACE(absl::StrCat(ranks, " ranks, ", absl::StrJoin(layout, " ")));
      ASSERT_OK(RemoveTree(root / "run"));
      const Arguments flags = {absl::StrCat("--nproc=", ranks), absl::StrCat("--max_steps=", kSteps)};
      ASSERT_OK(TrainOnThreads(root / "tiny.textproto", root / "run", overrides + layout + flags));
      TensorMap before = plain.InitialState();
      for (int step = 1; step <= kSteps; ++step) {
        const TensorMap after = SavedState(root / absl::StrCat("run/checkpoints/step_", step));
        ASSERT_NO_FATAL_FAILURE(plain.CheckStep(root / "run", step, before, after));
        before = after;
      }
    }
  }
}

class EveryLayoutTest : public LayoutTest {};

TEST_P(EveryLayoutTest, EachResumeMayChangeTheLayout) {
  for (const Arguments& layout :
       std::vector<Arguments>{{"--max_steps=2", "--nproc=3", "parallel.zero_stage=3"},
                              {"--max_steps=5", "--nproc=4", "parallel.pipeline_stages=2", "parallel.zero_stage=1"},
                              {"--max_steps=7", "parallel.offload=disk"},
                              {"--max_steps=9", "--nproc=2", "parallel.zero_stage=2", "parallel.bucket_mib=0"},
                              {"--nproc=2", "parallel.zero_stage=3"}}) {
    ASSERT_OK(TrainOnThreads(root / "tiny.textproto", root / "moved", KeepEveryStep() + layout));
  }
  // These are the first and the last step after each resume.
  EXPECT_TRUE(StepsRepeatInOneProcess(root / "moved", {3, 5, 6, 7, 8, 9, 10, 12}));
}

// These move over every number of ranks: a U-Net, a transformer, and a loss that couples the samples.
bool MovesOverAllRanks(std::string_view family) { return GetsEveryLayout(family) || family == "clip"; }

class AllRanksTest : public LayoutTest {};

TEST_P(AllRanksTest, WithoutBitwiseEachStepAgreesToRounding) {
  const Arguments common = KeepEveryStep() + Arguments{"train.global_batch_size=11", "train.micro_batch_size=2",
                                                       "train.steps=6", "validation.samples=0", "grid.pictures=0"};
  int step = 0;
  for (const int ranks : {1, 2, 3, 5, 6, 7}) {
    ++step;
    const Arguments layout = {absl::StrCat("--max_steps=", step), absl::StrCat("--nproc=", ranks),
                              absl::StrCat("parallel.zero_stage=", step % 4)};
    ASSERT_OK(TrainOnThreads(root / "tiny.textproto", root / "moved", common + layout));
  }
  EXPECT_TRUE(StepsRepeatInOneProcess(root / "moved", {2, 3, 4, 5, 6}));
}

INSTANTIATE_TEST_SUITE_P(Each, AllRanksTest, testing::Values("decoder", "clip", "dalle"),
                         [](const auto& info) { return info.param; });

TEST_P(LayoutTest, BitwiseGivesTheSameBitsOnAnyRanks) {
  // There are 11 micro-batches, and the last is short.
  const Arguments common = {
      "train.bitwise=true",       "train.global_batch_size=21",
      "train.micro_batch_size=2", MovesOverAllRanks(GetParam()) ? "train.steps=7" : "train.steps=2",
      "train.threads=1",          "validation.samples=4",
      "validation.every_steps=4", "grid.pictures=0"};
  const Path config = root / "tiny.textproto";
  ASSERT_OK(TrainOnThreads(config, root / "whole", common + KeepEveryStep()));
  std::vector<Arguments> layouts = {{"--nproc=3", "parallel.zero_stage=3", "parallel.recompute=true"}};
  if (MovesOverAllRanks(GetParam())) {
    layouts = {{"--max_steps=1", "--nproc=7", "parallel.zero_stage=1"},
               {"--max_steps=2", "--nproc=2"},
               {"--max_steps=4", "--nproc=5", "parallel.zero_stage=3", "parallel.recompute=true"},
               {"--max_steps=5"},
               {"--max_steps=6", "--nproc=6", "parallel.zero_stage=2", "parallel.shard_ranks=3"},
               {"--nproc=3", "parallel.zero_stage=1", "parallel.offload=disk"}};
  }
  for (const Arguments& layout : layouts) ASSERT_OK(TrainOnThreads(config, root / "moved", common + layout));
  for (const char* name : {"loss", "grad_norm", "val_loss"})
    EXPECT_EQ(Metric(root / "moved", name), Metric(root / "whole", name));
  EXPECT_TRUE(SameBits(SavedState(root / "moved"), SavedState(root / "whole")));
  // They are the usual steps, to rounding.
  if (GetsEveryLayout(GetParam())) EXPECT_TRUE(StepsRepeatInOneProcess(root / "whole", {2, 7}));
}

INSTANTIATE_TEST_SUITE_P(Each, LayoutTest, testing::ValuesIn(kFamilies), [](const auto& info) { return info.param; });
INSTANTIATE_TEST_SUITE_P(Two, EveryLayoutTest, testing::Values("decoder", "dalle"),
                         [](const auto& info) { return info.param; });

using SwitchTest = RunTest;

TEST_F(SwitchTest, ShardedAndPipelinedRunsDrawAndCanBeSampled) {
  const auto sample = [&](const Path& run) {
    EXPECT_THAT(Execute("sample", {"--checkpoint", run, "--image_embeds", data.npy(0), "--out", root / "out.npy"}),
                Ends(0, ""));
    return LoadNpy(root / "out.npy");
  };
  Path plain;
  for (const char* layout : {"parallel.zero_stage=3", "parallel.pipeline_stages=3"}) {
    ASSERT_THAT(Train(layout, KeepEveryStep() + Arguments{"--nproc=3", "train.steps=4", layout}),
                Ends(0, "step_4.png"));
    plain = RepeatStep(root / layout, 4);
    EXPECT_TRUE(SameStep(root / layout, plain, 4));
    EXPECT_TRUE(Close(sample(root / layout), sample(plain), 1e-4));
  }
  ASSERT_THAT(Train("tuned", {"--nproc=2", "parallel.zero_stage=3", "optimizer.lr=0", "--max_steps=1",
                              "train.init_from=" + plain.string()}),
              Ends(0, ""));
  EXPECT_TRUE(Close(sample(root / "tuned"), sample(plain), 1e-6));
}

TEST_F(SwitchTest, BitwiseHoldsWithSeveralThreads) {
  const Arguments common = {
      "train.bitwise=true", "train.global_batch_size=16", "train.micro_batch_size=2", "train.steps=3",
      "train.threads=2",    "validation.samples=0",       "grid.pictures=0"};
  ASSERT_THAT(Train("alone", common), Ends(0, ""));
  ASSERT_THAT(Train("three", common + Arguments{"--nproc=3", "parallel.zero_stage=1"}), Ends(0, ""));
  EXPECT_TRUE(SameBits(SavedState(root / "three"), SavedState(root / "alone")));
}

TEST_F(SwitchTest, SixteenBitGradientsFollowTheOthers) {
  const Arguments options =
      KeepEveryStep() + Arguments{"--max_steps=4", "--nproc=2", "parallel.reduce_in_16_bits=true"};
  for (const char* layout : {"parallel.zero_stage=0", "parallel.zero_stage=2"}) {
    ASSERT_THAT(Train(layout, options + Arguments{layout}), Ends(0, ""));
    for (const int step : {2, 3, 4}) {
      const Path fp32 = RepeatStep(root / layout, step);
      EXPECT_FALSE(SameStep(root / layout, fp32, step));
      const double norm = Metric(fp32, "grad_norm").at(step);
      EXPECT_NEAR(Metric(root / layout, "grad_norm").at(step), norm, 0.01 * norm);
    }
  }
}

TEST_F(SwitchTest, WhatCannotWorkIsRefused) {
  const std::vector<std::pair<Arguments, std::string>> cases = {
      {{"parallel.pipeline_stages=2"}, "Start a multiple of it"},
      {{"parallel.pipeline_stages=100"}, "has only"},
      {{"--nproc=2", "parallel.pipeline_stages=2", "parallel.zero_stage=2"}, "must be 0 or 1"},
      {{"parallel.shard_ranks=1"}, "needs parallel.zero_stage"},
      {{"--nproc=3", "parallel.shard_ranks=2", "parallel.zero_stage=1"}, "must divide the 3 ranks"},
      {{"train.bitwise=true"}, "train.micro_batch_size"},
      {{"--nproc=2", "train.bitwise=true", "train.micro_batch_size=100"}, "needs a micro-batch for each rank"},
      {{"--nproc=2", "train.global_batch_size=1"}, "leaves no sample for some of 2 ranks"},
      {{"train.bitwise=true", "train.micro_batch_size=3", "parallel.reduce_in_16_bits=true"}, "does not go with"},
      {{"train.bitwise=true", "train.micro_batch_size=3", "train.deterministic=false"}, "needs deterministic kernels"},
      {{"parallel.offload=disk", "parallel.offload_dir=/proc/none"}, "Set parallel.offload_dir"}};
  for (const auto& [arguments, message] : cases) EXPECT_THAT(Train("run", arguments), Ends(2, message));
}

TEST_F(SwitchTest, ADryRunFindsALayoutThatFits) {
  const Arguments prior = {"--config=configs/prior_vit_l14.textproto", "--dry_run", "--ranks=8"};
  // Five copies of 101,756,544 floats are 1.9 GiB, and the weights in 16 bits make that 2.1 GiB. ZeRO-3 keeps an eighth
  // of the floats alone, which is 242.6 MiB. An all-reduce sends 2 x 7/8 of one copy, which is 679.3 MiB. The buckets'
  // padding adds a little to each.
  const Finished plain = Execute("train", prior + Arguments{"--device_gib=80"});
  EXPECT_THAT(plain, AllOf(Ends(0, "state 2.1 GiB"), Ends(0, "micro_batch_size=40 parallel.zero_stage=0 ")));
  EXPECT_THAT(plain.output, testing::ContainsRegex(R"(sent in a step: 679\.[3-9] MiB)"));
  // The frozen ViT-L/14 is counted too, and its weights alone take 0.8 GiB.
  const Finished sharded =
      Execute("train", prior + Arguments{"--device_gib=2", "parallel.zero_stage=3", "parallel.shard_ranks=8"});
  EXPECT_THAT(sharded, Ends(0, "zero_stage=3 parallel.recompute=true parallel.offload=none parallel.shard_ranks=\n"));
  EXPECT_THAT(sharded.output, testing::ContainsRegex(R"(state 242\.[6-9] MiB)"));
  EXPECT_THAT(Execute("train", prior + Arguments{"--device_gib=0.5"}), Ends(0, "no layout fits"));
}

}  // namespace
}  // namespace dalle2
