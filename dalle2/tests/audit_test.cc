// Digests, the checks for a wrong device, and `verify`. ci/wrong_device has the cases with processes and restarts.

#include "absl/strings/str_replace.h"
#include "dalle2/base/hash.h"
#include "dalle2/checkpoint/checkpoint.h"
#include "dalle2/checkpoint/digest.h"
#include "dalle2/checkpoint/history.h"
#include "dalle2/config/fields.h"
#include "dalle2/families/make_task.h"
#include "dalle2/faults/fault_record.h"
#include "dalle2/kernels/dispatch.h"
#include "dalle2/testing/files.h"
#include "dalle2/testing/mock_accelerator.h"
#include "dalle2/testing/status.h"
#include "dalle2/tests/runs.h"
#include "dalle2/tests/thread_ranks.h"
#include "dalle2/training/checksums.h"
#include "dalle2/training/odd_ranks.h"
#include "dalle2/training/rehearsal.h"
#include "dalle2/training/replay.h"
#include "dalle2/training/trainer.h"

namespace dalle2 {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;

// The formula of docs/faults.md, an element at a time.
uint64_t PlainDigest(const TensorMap& state) {
  uint64_t digest = 0;
  for (const auto& [name, tensor] : state) {
    if (!name.starts_with("weights/")) continue;
    const auto* values = tensor.data_ptr<float>();
    const uint64_t seed = Hash(0, name);
    for (int64_t i = 0, count = tensor.numel(); i < count; ++i) {
      const auto bits = static_cast<uint64_t>(int64_t{std::bit_cast<int32_t>(values[i])});
      digest += bits * (Hash(seed, i / 1024) | 1U) * (Hash(0, i % 1024) | 1U);
    }
  }
  return digest;
}

void Flip(const at::Tensor& floats, int64_t index, int bit) {
  floats.view({-1}).view(at::kInt).narrow(0, index, 1).bitwise_xor_(static_cast<int32_t>(1U << bit));
}

TEST(DigestTest, IsTheSameHoweverTheWeightsAreCutAndOnAnyDevice) {
  const at::Tensor large = Rng(1).Normal({(1 << 20) + 2077})[0];
  const TensorMap state = {{"weights/a", large}, {"weights/b", at::full({}, -2.5)}, {"ema/a", at::ones({3})}};
  const uint64_t expected = PlainDigest(state);
  EXPECT_EQ(DigestOfWeights(AsPieces(state)), expected);
  const Pieces first = {{"weights/a", {large.numel()}, 0, large.slice(0, 0, 1500)}};
  const Pieces rest = {{"weights/b", {}, 0, state.at("weights/b").to(MockAccelerator())},
                       {"weights/a", {large.numel()}, 1500, large.slice(0, 1500).to(MockAccelerator())}};
  EXPECT_EQ(DigestOfWeights(first) + DigestOfWeights(rest), expected);
}

TEST(DigestTest, ChangesWithAnyBitAPlaceOrAName) {
  const at::Tensor values = at::arange(5, at::kFloat);
  const auto digest = [](const std::string& name, const at::Tensor& x) {
    return DigestOfWeights(AsPieces({{name, x}}));
  };
  std::set<uint64_t> digests = {digest("weights/a", values), digest("weights/b", values),
                                digest("weights/a", values.flip(0))};
  for (int bit = 0; bit < 5 * 32; ++bit) {
    const at::Tensor flipped = values.clone();
    Flip(flipped, bit / 32, bit % 32);
    digests.insert(digest("weights/a", flipped));
  }
  EXPECT_EQ(digests.size(), 3 + 5 * 32);
  // Runs have recorded digests, so this value must stay. Python's integers gave it.
  EXPECT_EQ(DigestText(digest("weights/a", values)), "6cb3bd895dc00000");
}

TEST(MemoryGuardTest, NamesTheFirstStepAndMakesTheHostWaitOnlyWhenAsked) {
  for (const auto& [device, index] : {std::pair{MockAccelerator(), 0}, {MockAccelerator(), 1}, {at::kCPU, 0}}) {
    const Tensors buffers = {at::ones({1024}, device), at::ones({7}, device)};
    const at::Tensor& struck = buffers[index];
    const int64_t stalls = MockAcceleratorStalls();
    MemoryGuard guard(buffers);
    for (int step = 1; step <= 4; ++step) {
      if (step >= 3) struck.narrow(0, 5, 1).neg_();
      guard.Compare(step);
      for (const at::Tensor& buffer : buffers) buffer.add_(1);
      guard.Seal();
    }
    EXPECT_EQ(MockAcceleratorStalls(), stalls);
    EXPECT_EQ(guard.FirstChange(), 3);
  }
}

TEST(OddRanksTest, OnlyAMajorityOfTheSameGroupOutvotes) {
  EXPECT_TRUE(FindOddRanks({1, 1, 2, 3}, {7, 7, 8, 9}).empty());
  const OddRanks odd = FindOddRanks({1, 2, 1, 2, 1, 3, 3, 3, 3}, {7, 7, 8, 8, 8, 5, 5, 6, 7});
  EXPECT_THAT(odd.outvoted, ElementsAre(0));
  EXPECT_THAT(odd.tied, ElementsAre(1, 3, 5, 6, 7, 8));
}

TEST(RehearsalTest, RefusesWhatItDoesNotUnderstand) {
  EXPECT_OK(Rehearsal::Parse("slow,node=n2,factor=1.5,step=3"));
  EXPECT_THAT(Rehearsal::Parse("flip,local_rank=1"), IsBadInput("must begin with"));
  EXPECT_THAT(Rehearsal::Parse("flip_weights,step=2"), IsBadInput("names no device"));
  EXPECT_THAT(Rehearsal::Parse("flip_weights,local_rank=0,bit=32"), IsBadInput("bit must be 0 to 31"));
  EXPECT_THAT(Rehearsal::Parse("flip_gradients,local_rank=0,factor=2"), IsBadInput("no key 'factor'"));
  EXPECT_THAT(Rehearsal::Parse("slow,local_rank=0,factor=nan"), IsBadInput("factor must be"));
}

// Four micro-batches a step, and a checkpoint after every second step.
class AuditTest : public RunTest {
 protected:
  absl::Status TrainRun(const std::string& run, const Arguments& more = {}, const std::string& fault = "") const {
    setenv(kRehearsalVariable, fault.c_str(), /*replace=*/1);
    SetFaultFolder(root / run);
    absl::Status status = TrainOnThreads(root / "tiny.textproto", root / run, common + more);
    unsetenv(kRehearsalVariable);
    return status;
  }

  std::vector<int64_t> Saved(const std::string& run) const { return CheckpointHistory(root / run).Steps().value(); }
  Path Checkpoint(const std::string& run, int step) const { return CheckpointHistory(root / run).Folder(step); }

  // Of the run's one fault.
  std::vector<int> Culprits(const std::string& run) const {
    const std::vector<Fault> faults = ReadFaults(root / run);
    EXPECT_EQ(faults.size(), 1);
    std::vector<int> ranks;
    for (const Fault& fault : faults) {
      EXPECT_EQ(fault.kind, FaultKind::kWrongDevice);
      for (const RankPlace& place : fault.culprits) ranks.push_back(place.rank);
    }
    return ranks;
  }

  absl::StatusOr<ReplayResult> Verify(const std::string& run, int step, int steps = 0) const {
    ASSIGN_OR_RETURN(const Stretch stretch, Stretch::Find(Checkpoint(run, step), steps, {}));
    absl::StatusOr<ReplayResult> result;
    OnRanks(1, stretch.configs.begin()->second, [&](const Job& job) {
      result = Replay(stretch, job, "", [](const Config& config) { return MakeTask(config, at::kCPU); });
    });
    return result;
  }

  const Arguments common = {"train={global_batch_size: 4 micro_batch_size: 1 bitwise: true threads: 1 steps: 4}",
                            "decoder.unet.dim_mults=[1]",
                            "checkpoint.every_steps=2",
                            "validation={samples: 0}",
                            "grid.pictures=0",
                            "tracker={report: false tensorboard: false}"};
};

TEST_F(AuditTest, AFlippedBitIsCaughtAndNamedAndTheResumedRunIsRight) {
  ASSERT_OK(TrainRun("whole"));
  struct Case {
    std::string fault;
    int ranks;
    int zero_stage;
    int culprit;
    std::string evidence;
  };
  const std::vector<Case> cases = {{"flip_weights", 2, 0, 1, "changed in memory before the update of step 3"},
                                   {"flip_weights", 3, 0, 0, "differ from those of most replicas"},
                                   {"flip_weights", 4, 1, 2, "changed in memory"},
                                   {"flip_weights", 3, 2, 1, "changed in memory"},
                                   {"flip_weights", 2, 3, 0, "changed in memory"},
                                   {"flip_gradients", 4, 0, 3, "differ from those of most ranks"},
                                   {"flip_gradients", 2, 1, 0, "that all ranks had at step 2"},
                                   {"flip_gradients", 3, 2, 2, "differ from those of most ranks"},
                                   {"flip_gradients", 2, 3, 1, "that all ranks had at step 2"}};
  for (const auto& [fault, ranks, zero_stage, culprit, evidence] : cases) {
    const std::string run = absl::StrCat(fault, ranks, zero_stage);
    SCOPED_TRACE(run);
    const Arguments layout = {absl::StrCat("--nproc=", ranks), absl::StrCat("parallel.zero_stage=", zero_stage)};
    const absl::Status status = TrainRun(run, layout, absl::StrCat(fault, ",step=3,bit=0,local_rank=", culprit));
    EXPECT_TRUE(absl::IsInternal(status));
    EXPECT_THAT(status.message(), HasSubstr(absl::StrCat("the device of rank ", culprit, " is wrong")));
    EXPECT_THAT(status.message(), HasSubstr(evidence));
    EXPECT_THAT(Culprits(run), ElementsAre(culprit));
    EXPECT_THAT(Saved(run), ElementsAre(2));
    ASSERT_OK(TrainRun(run));
    EXPECT_TRUE(SameBits(SavedState(root / run), SavedState(root / "whole")));
  }
}

TEST_F(AuditTest, APipelinesStagesAreCheckedAtTheCadenceBeforeAnySave) {
  const absl::Status status =
      TrainRun("run", {"--nproc=4", "train.bitwise=false", "parallel.pipeline_stages=2", "health.every_steps=1"},
               "flip_gradients,local_rank=3");
  EXPECT_THAT(status.message(), HasSubstr("that all ranks had at step 0. Step 1 is not saved"));
  EXPECT_THAT(Culprits("run"), ElementsAre(3));
  EXPECT_THAT(Saved("run"), IsEmpty());
}

TEST_F(AuditTest, AFlipThatMakesTheRunDivergeIsBlamedOnTheDevice) {
  const absl::Status status =
      TrainRun("run", {"--nproc=2", "train.max_skipped_steps=1"}, "flip_gradients,local_rank=1,bit=30");
  EXPECT_THAT(status.message(), HasSubstr("the device of rank 1 is wrong"));
  EXPECT_THAT(status.message(), HasSubstr("Step 1 is not saved"));
}

TEST_F(AuditTest, WithNothingToTellTwoRanksApartNeitherIsLeftOut) {
  const absl::Status status = TrainRun("run", {"--nproc=2", "health.memory=none"}, "flip_weights,local_rank=1");
  EXPECT_THAT(status.message(), HasSubstr("the suspects are rank 0 and rank 1"));
  EXPECT_THAT(Culprits("run"), IsEmpty());
}

TEST_F(AuditTest, RanksWithOtherKernelsRaiseNoAlarm) {
  Config config;
  ASSERT_OK(ParseText(TinyConfig(data), "", config));
  ASSERT_OK(ApplyOverrides(common + Arguments{"train.steps=2"}, config));
  OnRanks(3, config, [&](const Job& job) {
    std::optional<IsaLimit> plain;
    if (job.group->rank() == 2) plain.emplace(simd::Isa::kNone);
    EXPECT_OK(dalle2::Train(MakeTask(config, at::kCPU).value(), job, {.folder = root / "run"}));
  });
}

TEST_F(AuditTest, EachSavedStepHasTheDigestOfItsCheckpointAndTheMetricsHaveNone) {
  ASSERT_OK(TrainRun("run", {"--nproc=4", "parallel.zero_stage=3", "parallel.shard_ranks=2", "log.every_steps=3"}));
  const AuditRecord record = AuditRecord::Read(root / "run").value();
  EXPECT_EQ(Metric(root / "run", "loss").size(), 2);
  EXPECT_FALSE(record.lines.at(4).contains("digest"));
  EXPECT_EQ(record.digests.size(), 2);
  for (const int step : {2, 4}) {
    const uint64_t digest = PlainDigest(SavedState(Checkpoint("run", step)));
    EXPECT_EQ(record.digests.at(step), DigestText(digest));
    EXPECT_EQ(ReadManifest(Checkpoint("run", step))->digest(), digest);
  }
}

// Flips a bit of a stored tensor, and gives the checkpoint checksums that fit.
void Tamper(const Path& checkpoint, const std::string& prefix) {
  const TensorMap state = SavedState(checkpoint);
  Flip(state.lower_bound(prefix)->second, 0, 0);
  Manifest manifest = ReadManifest(checkpoint).value();
  *manifest.mutable_tensors() = WriteTensors(checkpoint, "other.safetensors", AsPieces(state))->tensors();
  CHECK_EQ(WriteManifest(checkpoint, manifest), absl::OkStatus());
}

MATCHER_P2(PartsAt, step, text, "") {  // NOLINT(readability-identifier-naming)
  *result_listener << (arg.ok() ? arg->text : arg.status().ToString());
  return arg.ok() && !arg->agrees && arg->step == step && absl::StrContains(arg->text, text);
}

std::map<Path, std::string> FilesOf(const Path& folder) {
  std::map<Path, std::string> files;
  for (const auto& entry : std::filesystem::recursive_directory_iterator(folder))
    files[entry.path()] = entry.is_regular_file() ? Contents(entry.path()) : "";
  return files;
}

TEST_F(AuditTest, VerifyPassesOnFourRanksAndNamesTheStepThatWasTamperedWith) {
  ASSERT_OK(TrainRun("run", {"--nproc=4", "parallel.zero_stage=2"}));
  const std::map<Path, std::string> files = FilesOf(root / "run");
  ASSERT_OK_AND_ASSIGN(const ReplayResult whole, Verify("run", 0));
  EXPECT_TRUE(whole.agrees);
  EXPECT_THAT(whole.text, HasSubstr("losses 4, digests 2, checkpoints 2"));
  EXPECT_EQ(FilesOf(root / "run"), files);
  EXPECT_THAT(Verify("run", 4), IsBadInput("nothing to compare"));
  EXPECT_THAT(Verify("run", 2, 3), IsBadInput("Give --steps=2"));
  EXPECT_THAT(Verify("run", 1), IsBadInput("has kept the steps [2, 4]"));
  EXPECT_THAT(Stretch::Find(Checkpoint("run", 2), 1, {"seed=9"}), IsBadInput("seed: 3, now 9"));

  for (const char* copy : {"loss", "digest", "moments", "first", "damaged"}) CopyRun(root / "run", root / copy, 4);
  const AuditRecord record = AuditRecord::Read(root / "run").value();
  const auto edit = [&](const Path& file, const std::string& from, const std::string& to) {
    Put(root / file, absl::StrReplaceAll(Contents(root / "run" / file.filename()), {{from, to}}));
  };
  const nlohmann::json loss = record.lines.at(3).at("loss");
  edit("loss/metrics.jsonl", loss.dump(), nlohmann::json(std::nextafter(loss.get<float>(), 0.0F)).dump());
  EXPECT_THAT(Verify("loss", 2), PartsAt(3, "has the loss"));
  edit("digest/events.jsonl", record.digests.at(4), DigestText(1));
  EXPECT_THAT(Verify("digest", 2), PartsAt(4, "has the digest 0000000000000001"));
  Tamper(Checkpoint("moments", 4), "adam_v/");
  EXPECT_THAT(Verify("moments", 2), PartsAt(4, "the checkpoint's adam_v/"));
  Tamper(Checkpoint("first", 2), "weights/");
  EXPECT_THAT(Verify("first", 2), PartsAt(2, "the manifest has the digest"));
  ASSERT_OK(RemoveTree(Checkpoint("damaged", 4) / "part-00001.safetensors"));
  EXPECT_THAT(Execute("verify", {"--checkpoint", Checkpoint("damaged", 2), "--steps=2"}), Ends(1, "part at step"));
}

TEST_F(AuditTest, VerifyFollowsAmendmentsResumesAndThePlateauMonitor) {
  // No gain is large enough but the first, so the rate falls after each later validation.
  Arguments options = {"train.steps=8", "validation={samples: 1 every_steps: 1}", "checkpoint.keep_last=1",
                       "stopping={min_change: 0.9 metric: 'val_loss' plateau {patience: 1}}", "ema.enabled=false"};
  ASSERT_OK(TrainRun("run", options + Arguments{"--max_steps=3"}));
  options =
      options + Arguments{"optimizer.lr=1e-3", "train.global_batch_size=3", "ema.enabled=true", "data.flip=false"};
  ASSERT_OK(TrainRun("run", options + Arguments{"--max_steps=5", "--amend", "--nproc=2"}));
  options = options + Arguments{"train.micro_batch_size=2", "stopping.plateau.factor=0.25"};
  ASSERT_OK(TrainRun("run", options + Arguments{"--max_steps=7"}));
  ASSERT_LT(Metric(root / "run", "lr").at(7), 1e-3 / 8);
  ASSERT_OK_AND_ASSIGN(const ReplayResult result, Verify("run", 0));
  EXPECT_TRUE(result.agrees) << result.text;
  EXPECT_EQ(result.step, 7);

  ASSERT_OK(TrainRun("run", options + Arguments{"train.bitwise=false"}));
  EXPECT_THAT(Verify("run", 0), IsBadInput("took step 8 without train.bitwise"));
}

}  // namespace
}  // namespace dalle2
