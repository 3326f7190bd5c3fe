// Ranks that die, freeze or differ, a full disk, and overflow. ci/soak is the long form of the first two.

#include <sys/resource.h>

#include <array>
#include <atomic>
#include <cmath>
#include <csignal>
#include <random>
#include <set>
#include <thread>

#include "dalle2/base/status.h"
#include "dalle2/checkpoint/checkpoint.h"
#include "dalle2/config/fields.h"
#include "dalle2/distributed/comm/sockets.h"
#include "dalle2/families/make_task.h"
#include "dalle2/faults/fault_record.h"
#include "dalle2/testing/files.h"
#include "dalle2/testing/status.h"
#include "dalle2/tests/runs.h"
#include "dalle2/tests/thread_ranks.h"
#include "dalle2/tracking/progress.h"
#include "dalle2/training/stepper.h"
#include "dalle2/training/trainer.h"

namespace dalle2 {
namespace {

using ::testing::AllOf;
using ::testing::ElementsAre;
using ::testing::HasSubstr;

class FaultTest : public RunTest {
 protected:
  size_t LoggedSteps(const std::string& run) const {
    return std::ranges::count(ReadFile(root / run / "metrics.jsonl").value_or(""), '\n');
  }

  // No file of theirs can grow beyond that.
  static void LimitFiles(const Process& job, rlim_t bytes) {
    const rlimit limit = {bytes, RLIM_INFINITY};
    for (const pid_t rank : job.Children()) prlimit(rank, RLIMIT_FSIZE, &limit, nullptr);
  }

  // Two ranks as threads of this process. Each gets its task and its job.
  void OnTwoRanks(const Arguments& overrides, const std::function<void(Task, const Job&)>& work) const {
    Config config;
    ASSERT_OK(ParseText(TinyConfig(data), "", config));
    ASSERT_OK(ApplyOverrides(overrides, config));
    OnRanks(2, config, [&](const Job& job) { work(MakeTask(config, at::kCPU).value(), job); });
  }
};

TEST_F(FaultTest, AShortSoakEndsWithTheUnbrokenRunsBits) {
  const Arguments options = {"train.bitwise=true", "train.global_batch_size=4", "train.micro_batch_size=1",
                             "train.steps=100000", "checkpoint.every_steps=2",  "validation.samples=0",
                             "grid.pictures=0",    "parallel.timeout_s=8"};
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed)
  for (const auto& [signal, rank] : {std::pair{SIGKILL, 2}, {SIGSTOP, 1}, {SIGTERM, 3}, {SIGSTOP, 0}, {SIGKILL, 0}}) {
    const size_t before = LoggedSteps("broken");
    Process job(
        TrainCommand("broken", options + Arguments{"--nproc=4", absl::StrCat("parallel.zero_stage=", random() % 4)}));
    ASSERT_TRUE(Eventually([&] { return LoggedSteps("broken") > before + 2; })) << job.Output();
    std::this_thread::sleep_for(std::chrono::milliseconds(random() % 200));
    kill(job.Children().at(rank), signal);
    EXPECT_THAT(job.Wait(), signal == SIGTERM
                                ? Ends(75, std::string("Saved"))
                                : Ends(1, absl::StrCat("error: rank ", rank, " on ", HostName(), " has ended")))
        << strsignal(signal);
  }
  const Arguments to_the_end = options + Arguments{absl::StrCat("train.steps=", LoggedSteps("broken") + 3)};
  ASSERT_THAT(Train("broken", to_the_end + Arguments{"--nproc=2"}), Ends(0, "Resuming"));
  ASSERT_THAT(Train("whole", to_the_end), Ends(0, ""));
  EXPECT_EQ(Metric(root / "broken"), Metric(root / "whole"));
  EXPECT_TRUE(SameBits(SavedState(root / "broken"), SavedState(root / "whole")));
}

TEST_F(FaultTest, LocalRanksRestartWithoutAWrongDevice) {
  const Arguments options = {"train.bitwise=true", "train.global_batch_size=4", "train.micro_batch_size=1",
                             "train.steps=40",     "checkpoint.every_steps=2",  "validation.samples=0",
                             "grid.pictures=0"};
  ASSERT_THAT(Train("whole", options), Ends(0, ""));
  Process job(TrainCommand("broken", options + Arguments{"--nproc=2", "--max_restarts=1"}));
  ASSERT_TRUE(Eventually([&] { return LoggedSteps("broken") > 4; })) << job.Output();
  const pid_t victim = job.Children().at(1);
  kill(victim, SIGSTOP);
  const RankPlace first = {.rank = 0, .host = HostName(), .node = HostName(), .local_rank = 0};
  ASSERT_OK(WriteFault(root / "broken", {.start = "earlier", .kind = FaultKind::kWrongDevice, .culprits = {first}}));
  kill(victim, SIGKILL);
  EXPECT_THAT(job.Wait(), AllOf(Ends(0, "restart 1 of 1"), Ends(0, "leaving out rank 0"), Ends(0, ": 1 rank, ")));
  EXPECT_EQ(Metric(root / "broken"), Metric(root / "whole"));
  EXPECT_TRUE(SameBits(SavedState(root / "broken"), SavedState(root / "whole")));

  const Arguments folder = {"--output_dir", root / "broken"};
  EXPECT_THAT(Execute("restarts", folder), AllOf(Ends(0, "\n  Restarted.\n"), Ends(0, "Left out: rank 0")));
  EXPECT_THAT(Train("broken", options), Ends(2, "--repaired=all"));
  EXPECT_THAT(Execute("restarts", folder + Arguments{"--repaired=all"}), Ends(0, "may use rank 0"));
}

TEST_F(FaultTest, RestartsEndWhenOneStepKeepsFailing) {
  const Arguments diverging = {"--max_restarts=1", "optimizer={lr: 1e30}", "train.max_skipped_steps=1"};
  EXPECT_THAT(Train("run", diverging), Ends(1, "1 restart got no further"));
  const std::vector<Fault> faults = ReadFaults(root / "run");
  ASSERT_EQ(faults.size(), 2);
  EXPECT_THAT(faults[1].message, HasSubstr("not finite"));
  EXPECT_THAT(Train("other", {"--max_restarts=1", "data.url=nowhere"}), Ends(2, "nowhere"));
  EXPECT_TRUE(ReadFaults(root / "other").empty());
}

TEST_F(FaultTest, AFullDiskCostsOnlyItsCheckpoints) {
  const Arguments options = {"--nproc=2", "train.steps=100000", "checkpoint.every_steps=2", "checkpoint.keep_last=1",
                             "validation.samples=0"};
  Process job(TrainCommand("run", options));
  const auto says = [&](const char* text) {
    return Eventually([&, start = job.Output().size()] { return job.Output().find(text, start) != std::string::npos; });
  };
  ASSERT_TRUE(says("Saved"));
  LimitFiles(job, 200000);
  ASSERT_TRUE(says("is intact. Training goes on")) << job.Output();
  LimitFiles(job, RLIM_INFINITY);
  ASSERT_TRUE(says("Saved"));
  LimitFiles(job, 200000);
  kill(job.pid(), SIGTERM);
  EXPECT_THAT(job.Wait(), AllOf(Ends(1, "is not saved: "), Ends(1, "File too large")));
  EXPECT_EQ(ListFolder(root / "run/checkpoints")->size(), 1);
  EXPECT_THAT(Train("run", options + Arguments{absl::StrCat("--max_steps=", LoggedSteps("run") + 1)}),
              Ends(0, "Resuming"));
}

TEST_F(FaultTest, DamageThatOnlyOneShardReadsIsFound) {
  const Arguments options = {"--nproc=2", "parallel.zero_stage=3", "checkpoint.every_steps=2"};
  ASSERT_THAT(Train("run", options + Arguments{"--max_steps=4"}), Ends(0, ""));
  const Path part = root / "run/checkpoints/step_4/part-00001.safetensors";
  std::string bytes = Contents(part);
  bytes[bytes.size() - 1] ^= 1;
  Put(part, bytes);
  EXPECT_THAT(Train("run", options + Arguments{"--max_steps=5"}),
              AllOf(Ends(0, "damaged_4"), Ends(0, "checkpoints/step_2.")));
}

TEST_F(FaultTest, TheLastEachKthAndTheBestAreKept) {
  // At this rate the loss falls, and then rises again.
  const Arguments options = {"train.steps=24", "optimizer={lr: 0.3 warmup_steps: 24}", "ema.enabled=false",
                             "validation.every_steps=1",
                             "checkpoint={every_steps: 5 keep_last: 1 keep_every_steps: 10 keep_best: true}"};
  ASSERT_THAT(Train("run", options + Arguments{"--max_steps=17"}), Ends(0, ""));
  ASSERT_THAT(Train("run", options + Arguments{"--nproc=2"}), Ends(0, ""));
  const std::map<int, double> losses = Metric(root / "run", "val_loss");
  const int best = std::ranges::min_element(losses, {}, [](const auto& entry) { return entry.second; })->first;
  ASSERT_LT(best, 24);
  EXPECT_THAT(ListFolder(root / "run/checkpoints").value(),
              testing::UnorderedElementsAreArray(
                  std::set<std::string>{"step_10", "step_20", "step_24", absl::StrCat("step_", best)}));
}

TEST_F(FaultTest, RanksWithOtherConfigsOrBuildsAreRefused) {
  OnTwoRanks({}, [&](Task task, const Job& job) {
    EXPECT_THAT(dalle2::Train(task, job, {.folder = root / "run", .build = absl::StrCat("build ", job.group->rank())}),
                IsBadInput("rank 1: it runs build 1, and rank 0 runs build 0"));
    task.config.set_seed(job.group->rank());
    EXPECT_THAT(dalle2::Train(task, job, {.folder = root / "run"}),
                IsBadInput("rank 1: its config differs from rank 0's (seed: 0, now 1)"));
  });
}

TEST_F(FaultTest, ARankThatIsStuckIsNamed) {
  // Its loader waits for a command, while its pulse goes on.
  const std::string url =
      "data.url=pipe:[ $DALLE2_NPROC_INDEX = 0 ] || sleep 25; cat " + (data.data() / "{00000..00002}.tar").string();
  EXPECT_THAT(Train("run", {"--nproc=2", "parallel.timeout_s=6", url}),
              Ends(1, absl::StrCat("rank 1 on ", HostName(), " is alive, but stuck")));
}

TEST(LongWorkTest, OtherRanksStayUntilRankZeroHasFinished) {
  std::atomic<bool> finished = false;
  OnRanks(2, {}, [&](const Job& job) {
    const absl::Status status = LongWorkOnRankZero(*job.group, [&] {
      std::this_thread::sleep_for(std::chrono::milliseconds(1200));
      finished = true;
      return BadInput("late");
    });
    EXPECT_THAT(status, IsBadInput("late"));
    EXPECT_TRUE(finished);
  });
}

TEST_F(FaultTest, AnOverflowOnOneRankSkipsTheStepOnAllAndTheScaleIsSaved) {
  for (const char* layout : {"parallel.zero_stage=0", "parallel.zero_stage=3"}) {
    OnTwoRanks({"train.precision=fp16", "decoder.unet.self_cond=false", "validation.samples=0", layout},
               [&](Task task, const Job& job) {
                 Network spoilt;
                 int pass = 0;
                 for (Block block : task.network.blocks()) {
                   if (block.name == "init_conv") {
                     block.forward = [&, forward = block.forward](const Tensors& in, const Rng& rng) {
                       Tensors out = forward(in, rng);
                       // Step 3 follows two steps and three checks of the devices.
                       if (++pass == 6 && job.group->rank() == 1)
                         out[0].register_hook([](const at::Tensor& gradient) { return (gradient + 1000) * 1000; });
                       return out;
                     };
                   }
                   spoilt.Add(block);
                 }
                 task.network = spoilt;
                 for (const int stop : {2, 3, 6})
                   EXPECT_OK(dalle2::Train(task, job, {.folder = root / layout, .max_steps = stop}));
               });
    const TensorMap before = SavedState(root / layout / "checkpoints/step_2");
    TensorMap after = SavedState(root / layout / "checkpoints/step_3");
    const TensorMap last = SavedState(root / layout);
    EXPECT_THAT((std::array{before.at("trainer/loss_scale").item<float>(), after.at("trainer/loss_scale").item<float>(),
                            last.at("trainer/loss_scale").item<float>()}),
                ElementsAre(65536, 32768, 32768));
    EXPECT_EQ(last.at("trainer/updates").item<float>(), 5);
    for (const char* name : {"trainer/loss_scale", "trainer/good_steps", "trainer/skipped_in_a_row"})
      after[name] = before.at(name);
    EXPECT_TRUE(SameBits(after, before));
  }
}

TEST_F(FaultTest, ALearnedVarianceStaysFiniteInFp16) {
  // With four timesteps, each batch meets both ends of the schedule.
  ASSERT_THAT(
      Train("run", {"train.precision=fp16", "train.steps=100", "decoder.diffusion={timesteps: 4 vb_loss_weight: 0.01}",
                    "optimizer={lr: 0.01}", "validation.every_steps=0"}),
      Ends(0, ""));
  for (const auto& [step, loss] : Metric(root / "run")) EXPECT_TRUE(std::isfinite(loss)) << step;
  EXPECT_GT(SavedState(root / "run").at("trainer/updates").item<float>(), 85);
}

TEST_F(FaultTest, RunningOutOfMemoryNamesTheSwitches) {
  const Finished finished =
      Process(Arguments{"prlimit", "--data=2000000000"} + TrainCommand("run", {"decoder.unet.dim=4096"})).Wait();
  EXPECT_THAT(finished.output, AllOf(HasSubstr("parallel.zero_stage"), HasSubstr("train.micro_batch_size")));
  EXPECT_EQ(finished.status, 1);
}

}  // namespace
}  // namespace dalle2
