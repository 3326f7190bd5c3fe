// A run is a function of its config: interruptions, ranks and threads do not change it. Most are real processes.

#include <csignal>
#include <thread>

#include "dalle2/checkpoint/history.h"
#include "dalle2/distributed/comm/sockets.h"
#include "dalle2/testing/files.h"
#include "dalle2/testing/recording.h"
#include "dalle2/testing/status.h"
#include "dalle2/tests/runs.h"
#include "dalle2/tests/same_step.h"
#include "dalle2/tests/thread_ranks.h"

namespace dalle2 {
namespace {

using ::testing::ElementsAre;

// A step that overflowed has no gradient norm.
MATCHER(SameValue, "") {  // NOLINT(readability-identifier-naming)
  const auto& [a, b] = arg;
  return a == b || (a.first == b.first && std::isnan(a.second) && std::isnan(b.second));
}

class SameRunTest : public RunTest {
 protected:
  using RunTest::RunTest;

  void ExpectSameBits(const std::string& run, const std::string& unbroken) const {
    for (const char* name :
         {"loss", "lr", "grad_norm", "samples", "val_loss", "val_loss_ema", "test_loss", "val_predicted_to_image"}) {
      EXPECT_THAT(Metric(root / run, name), testing::Pointwise(SameValue(), Metric(root / unbroken, name))) << name;
    }
    EXPECT_TRUE(SameBits(SavedState(root / run), SavedState(root / unbroken)));
    EXPECT_FALSE(Metric(root / unbroken).empty());
    if (!has_grid) return;
    ASSERT_OK_AND_ASSIGN(const std::vector<std::string> grids, ListFolder(root / unbroken / "samples"));
    EXPECT_FALSE(grids.empty());
    for (const std::string& grid : grids) {
      EXPECT_EQ(Contents(root / run / "samples" / grid), Contents(root / unbroken / "samples" / grid));
    }
  }

  size_t LoggedSteps(const std::string& run) const {
    return std::ranges::count(ReadFile(root / run / "metrics.jsonl").value_or(""), '\n');
  }

  bool has_grid = true;
};

class FamilyTest : public SameRunTest, public testing::WithParamInterface<const char*> {
 protected:
  FamilyTest() : SameRunTest(GetParam()) {
    const std::string_view family = GetParam();
    has_grid = family != "prior" && family != "clip";
  }
};

INSTANTIATE_TEST_SUITE_P(Each, FamilyTest, testing::ValuesIn(kFamilies), [](const auto& info) { return info.param; });

TEST_P(FamilyTest, StoppingAndResumingAcrossEpochsChangesNoBit) {
  const Arguments layouts =
      GetsEveryLayout(GetParam()) ? Arguments{"--nproc=1", "--nproc=2", "train.threads=2"} : Arguments{"--nproc=1"};
  for (const std::string& layout : layouts) {
    // This run has other addresses than the forked ones below.
    ASSERT_THAT(Process(TrainCommand("whole" + layout, {layout})).Wait(), Ends(0, "step 12/12"));
    // An epoch is under three steps.
    for (const char* stop : {"--max_steps=2", "--max_steps=7"})
      ASSERT_THAT(Train(layout, {layout, stop}), Ends(0, "Saved"));
    ASSERT_THAT(Train(layout, {layout, "data.threads=3"}), Ends(0, "Resuming"));
    EXPECT_EQ(Metric(root / layout).size(), 12);
    ExpectSameBits(layout, "whole" + layout);
  }
}

TEST_F(SameRunTest, SignalsSaveAndKillsLoseNothing) {
  const Arguments options = {"--nproc=2", "train.steps=100000", "checkpoint.every_steps=3", "checkpoint.keep_last=2"};
  size_t steps = 2;
  for (const int signal : {SIGTERM, SIGKILL, SIGUSR1, SIGKILL, SIGINT}) {
    Process job(TrainCommand("broken", options));
    ASSERT_TRUE(Eventually([&] { return LoggedSteps("broken") >= steps; })) << job.Output();
    // A kill comes while a checkpoint is being written.
    if (signal == SIGKILL) ASSERT_TRUE(Eventually([&] { return Exists(root / "broken/checkpoints/.draft"); }));
    const std::vector<pid_t> ranks = job.Children();
    ASSERT_EQ(ranks.size(), 2);
    // It is enough that one rank gets the signal.
    kill(signal == SIGUSR1 ? ranks[1] : job.pid(), signal);
    ASSERT_THAT(job.Wait(), signal == SIGKILL ? Ends(128 + SIGKILL, "") : Ends(75, "The same command resumes"));
    for (const pid_t rank : ranks) {
      ASSERT_TRUE(Eventually([&] { return ReadFile(absl::StrCat("/proc/", rank, "/cmdline")).value_or("").empty(); }));
    }
    if (signal != SIGKILL) EXPECT_EQ(CheckpointHistory(root / "broken").Steps()->front(), LoggedSteps("broken"));
    steps = LoggedSteps("broken") + 2;
  }
  // The run ends two checkpoints later, however far it has come.
  const size_t last = (LoggedSteps("broken") / 3 + 2) * 3;
  const Arguments to_the_end = options + Arguments{absl::StrCat("train.steps=", last)};
  ASSERT_THAT(Train("broken", to_the_end), Ends(0, "Resuming"));
  ASSERT_THAT(Train("whole", to_the_end), Ends(0, ""));
  ExpectSameBits("broken", "whole");
  EXPECT_THAT(ListFolder(root / "broken/checkpoints").value(),
              testing::UnorderedElementsAre(absl::StrCat("step_", last - 3), absl::StrCat("step_", last)));
}

TEST_F(SameRunTest, ASignalCutsALongEvaluationShortAndTheResumeMakesItUp) {
  const Arguments options = {"train.steps=2", "decoder.diffusion.timesteps=300", "decoder.sampler.steps="};
  ASSERT_THAT(Train("whole", options), Ends(0, ""));
  Process job(TrainCommand("broken", options));
  ASSERT_TRUE(Eventually([&] { return LoggedSteps("broken") == 2; }));
  kill(job.pid(), SIGTERM);
  ASSERT_THAT(job.Wait(), Ends(75, "step_2"));
  EXPECT_FALSE(Exists(root / "broken/samples/step_2.png"));
  ASSERT_THAT(Train("broken", options), Ends(0, "step_2.png"));
  ExpectSameBits("broken", "whole");
}

TEST_P(FamilyTest, AStepInMicroBatchesOnMoreThreadsAgreesToRounding) {
  const Arguments layout = {"train.micro_batch_size=4", "data.threads=4", "train.threads=2"};
  ASSERT_THAT(Train("run", KeepEveryStep() + layout + Arguments{"train.steps=4"}), Ends(0, "val_loss"));
  // That step is in the second epoch, and ends with a validation.
  EXPECT_TRUE(StepsRepeatInOneProcess(root / "run", {4}));
}

class EveryLayoutTest : public FamilyTest {};

INSTANTIATE_TEST_SUITE_P(Two, EveryLayoutTest, testing::Values("decoder", "dalle"),
                         [](const auto& info) { return info.param; });

TEST_P(EveryLayoutTest, EachStepAgreesToRoundingOnAnyRanks) {
  // A checkpoint names no rank, so the run moves. Each part ends with a validation.
  const std::vector<Arguments> parts = {
      {"--max_steps=4", "--nproc=3", "data.threads=2", "parallel.bucket_mib=16"},
      {"--max_steps=8", "train.micro_batch_size=4", "data.threads=4", "train.threads=2"},
      {"--nproc=2", "train.micro_batch_size=2", "parallel.recompute=true"}};
  for (const Arguments& part : parts) ASSERT_THAT(Train("moved", KeepEveryStep() + part), Ends(0, "val_loss"));
  EXPECT_TRUE(StepsRepeatInOneProcess(root / "moved", {2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12}));
}

TEST_F(SameRunTest, RanksFromALaunchersVariablesMayEachStartMore) {
  ASSERT_THAT(Train("local", {"--nproc=6", "train.steps=4"}), Ends(0, ""));
  const Listener free_port = Listen("127.0.0.1", 0).value();
  close(free_port.socket);
  const auto variables = [&](const char* rank) {
    return Environment{{"RANK", rank},
                       {"WORLD_SIZE", "2"},
                       {"MASTER_ADDR", "127.0.0.1"},
                       {"MASTER_PORT", absl::StrCat(free_port.port)}};
  };
  Process first(TrainCommand("nested", {"--nproc=3", "train.steps=4"}), variables("0"));
  Process second(TrainCommand("nested", {"--nproc=3", "train.steps=4"}), variables("1"));
  ASSERT_THAT(first.Wait(), Ends(0, "6 ranks from torchrun and --nproc"));
  ASSERT_THAT(second.Wait(), Ends(0, ""));
  ExpectSameBits("nested", "local");
}

TEST_F(SameRunTest, RanksInDifferentPrecisionsAreRefused) {
  const Listener free_port = Listen("127.0.0.1", 0).value();
  close(free_port.socket);
  Environment variables = {
      {"RANK", "0"}, {"WORLD_SIZE", "2"}, {"MASTER_ADDR", "127.0.0.1"}, {"MASTER_PORT", absl::StrCat(free_port.port)}};
  Process first(TrainCommand("run", {"train.precision=bf16"}), variables);
  variables["RANK"] = "1";
  Process second(TrainCommand("run", {"train.precision=fp16"}), variables);
  EXPECT_THAT(first.Wait(), Ends(2, "rank 1: it would compute in fp16, and rank 0 in bf16"));
  EXPECT_THAT(second.Wait(), Ends(2, ""));
}

TEST_F(SameRunTest, ADamagedCheckpointCostsOnlyItself) {
  ASSERT_THAT(Train("whole"), Ends(0, ""));
  ASSERT_THAT(Train("run", {"--max_steps=9", "checkpoint.every_steps=3"}), Ends(0, ""));
  const Path checkpoints = root / "run/checkpoints";
  std::string bytes = Contents(checkpoints / "step_9/part-00000.safetensors");
  bytes[bytes.size() - 100] ^= 1;
  Put(checkpoints / "step_9/part-00000.safetensors", bytes);
  Put(checkpoints / "step_6/manifest.textproto", Contents(checkpoints / "step_6/manifest.textproto").substr(0, 2000));
  Put(root / "run/metrics.jsonl", Contents(root / "run/metrics.jsonl") + R"({"step":10,"lo)");
  std::filesystem::rename(checkpoints / "step_3", root / "aside");
  EXPECT_THAT(Train("run"), Ends(2, "No checkpoint of this run is whole"));
  std::filesystem::rename(root / "aside", checkpoints / "step_3");
  EXPECT_THAT(Train("run"), Ends(0, "part-00000.safetensors does not match its checksum"));
  ExpectSameBits("run", "whole");
  EXPECT_THAT(ListFolder(checkpoints).value(), ElementsAre("damaged_6", "damaged_9", "step_12", "step_3"));
}

TEST_P(FamilyTest, SixteenBitsFollowThirtyTwoAndResumeExactly) {
  const Arguments common = {"train.steps=5", "checkpoint.every_steps=3"};
  const auto train_in_fp32 = [&](const Path& run, int last_step) {
    return TrainOnThreads(root / "tiny.textproto", run, common + Arguments{absl::StrCat("--max_steps=", last_step)});
  };
  ASSERT_OK(train_in_fp32(root / "fp32", 1));
  for (const std::string precision : {"bf16", "fp16"}) {
    const Arguments options = common + Arguments{"train.precision=" + precision};
    ASSERT_THAT(Process(TrainCommand(precision, options)).Wait(), Ends(0, precision));
    EXPECT_GT(SavedState(root / precision).at("trainer/updates").item<float>(), 0);
    CopyRun(root / precision, root / ("resumed" + precision), 3);
    ASSERT_THAT(Train("resumed" + precision, options), Ends(0, "Resuming"));
    ExpectSameBits("resumed" + precision, precision);

    // Steps 1 and 4 start from the same weights in both precisions.
    const Path switched = root / ("switched" + precision);
    CopyRun(root / precision, switched, 3);
    ASSERT_OK(train_in_fp32(switched, 4));
    int steps_like_fp32 = 0;
    for (const auto& [step, fp32] : {std::pair{1, root / "fp32"}, {4, switched}}) {
      const double loss = Metric(fp32).at(step);
      EXPECT_NEAR(Metric(root / precision).at(step), loss, 0.02 * loss) << precision << ", step " << step;
      const double norm = Metric(fp32, "grad_norm").at(step);
      if (std::abs(Metric(root / precision, "grad_norm").at(step) - norm) < 1e-6 * norm) ++steps_like_fp32;
    }
    EXPECT_LT(steps_like_fp32, 2) << "the gradients show no sign of " << precision;
  }
}

}  // namespace
}  // namespace dalle2
