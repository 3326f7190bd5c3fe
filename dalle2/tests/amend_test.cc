// --amend, --from and --replay: a run that changes its plan is still a function of its config and its record.

#include "absl/strings/substitute.h"
#include "dalle2/checkpoint/amendments.h"
#include "dalle2/checkpoint/checkpoint.h"
#include "dalle2/testing/files.h"
#include "dalle2/testing/status.h"
#include "dalle2/tests/runs.h"
#include "dalle2/tests/thread_ranks.h"
#include "dalle2/tracking/run_changes.h"
#include "dalle2/training/branch.h"

namespace dalle2 {
namespace {

namespace fs = std::filesystem;
using ::testing::AllOf;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::Not;

std::map<Path, std::string> FilesIn(const Path& folder) {
  std::map<Path, std::string> files;
  for (const fs::directory_entry& entry : fs::recursive_directory_iterator(folder)) {
    if (entry.is_regular_file()) files[entry.path()] = Contents(entry.path());
  }
  return files;
}

std::string Until(int step) { return absl::StrCat("--max_steps=", step); }

class AmendTest : public RunTest {
 protected:
  absl::Status TrainQuietly(const std::string& run, const Arguments& more) const {
    const Arguments quiet = {"validation.samples=0", "grid.pictures=0", "checkpoint.keep_last=0"};
    return TrainOnThreads(root / "tiny.textproto", root / run, quiet + more);
  }
  Path Checkpoint(const std::string& run, int step) const {
    return root / run / absl::StrCat("checkpoints/step_", step);
  }
  std::string From(const std::string& run, int step) const { return "--from=" + Checkpoint(run, step).string(); }

  // What the command line says for the step after `step`: a lower rate after 2, a larger batch after 4, and more data
  // after 6.
  Arguments PlanAfter(int step) const {
    return {"train.steps=8",
            "train.bitwise=true",
            "train.micro_batch_size=1",
            step < 2 ? "optimizer.lr=2e-3" : "optimizer.lr=1e-3",
            step < 4 ? "train.global_batch_size=2" : "train.global_batch_size=4",
            absl::StrCat("data.url=", data.data().string(), step < 6 ? "/{00000..00001}.tar" : "/{00000..00002}.tar")};
  }
  void ExpectSameRun(const std::string& run, const std::string& expected) const {
    EXPECT_EQ(Metric(root / run), Metric(root / expected));
    EXPECT_TRUE(SameBits(SavedState(root / run), SavedState(root / expected)));
  }
};

TEST_F(AmendTest, ABranchWithNoChangeRepeatsItsParentAndLeavesItAlone) {
  ASSERT_THAT(Train("parent", {"train.steps=5", "checkpoint.every_steps=2", "grid.every_steps=2"}), Ends(0, "Saved"));
  const std::map<Path, std::string> before = FilesIn(root / "parent");
  const Arguments branch = {From("parent", 2), "--output_dir", root / "branch"};
  ASSERT_THAT(Execute("train", branch + Arguments{Until(3)}), Ends(0, "Branched from"));
  EXPECT_FALSE(Exists(root / "branch/samples/step_4.png"));
  ASSERT_THAT(Execute("train", branch + Arguments{Until(4)}), Ends(0, "step_3"));
  ASSERT_THAT(Execute("train", {"--output_dir", root / "branch"}), Ends(0, "step_4"));

  ExpectSameRun("branch", "parent");
  EXPECT_EQ(Metric(root / "branch", "val_loss"), Metric(root / "parent", "val_loss"));
  for (const char* grid : {"samples/step_2.png", "samples/step_5.png"})
    EXPECT_EQ(Contents(root / "branch" / grid), Contents(root / "parent" / grid));
  EXPECT_TRUE(FilesIn(root / "parent") == before);
  const Manifest manifest = ReadManifest(Checkpoint("branch", 5)).value();
  EXPECT_TRUE(manifest.amendments().empty());
  EXPECT_EQ(manifest.branch_points(0).step(), 2);
  EXPECT_NE(manifest.run_id(), ReadManifest(Checkpoint("parent", 5))->run_id());
}

// Adam's update is proportional to the rate, if its moments and the next batch are the same.
TEST_F(AmendTest, HalfTheRateTakesHalfTheParentsNextStep) {
  ASSERT_OK(TrainQuietly("parent", {Until(4), "checkpoint.every_steps=1"}));
  ASSERT_OK(TrainQuietly("branch", {From("parent", 3), Until(4), "optimizer.lr=1e-3"}));
  const TensorMap start = SavedState(Checkpoint("parent", 3));
  const TensorMap parent = SavedState(root / "parent");
  double largest_step = 0;
  for (const auto& [name, tensor] : SavedState(root / "branch")) {
    if (name.starts_with("adam_")) EXPECT_TRUE(tensor.equal(parent.at(name))) << name;
    if (!name.starts_with("weights/")) continue;
    const at::Tensor step = parent.at(name) - start.at(name);
    EXPECT_LE((tensor - start.at(name) - step / 2).abs().max().item<double>(), 1e-6) << name;
    largest_step = std::max(largest_step, step.abs().max().item<double>());
  }
  EXPECT_GT(largest_step, 1e-3);
}

TEST_F(AmendTest, ThreeAmendmentsGiveTheSameBitsHoweverTheRunIsBroken) {
  for (const int step : {0, 2, 4, 6})
    ASSERT_OK(TrainQuietly("run", PlanAfter(step) + Arguments{"--amend", Until(step + 2)}));
  EXPECT_EQ(Metric(root / "run", "samples").at(8), 4 * 2 + 4 * 4);
  const Manifest manifest = ReadManifest(Checkpoint("run", 8)).value();
  EXPECT_EQ(SampleCount(manifest), 24);
  ASSERT_EQ(manifest.amendments_size(), 3);
  EXPECT_THAT(manifest.amendments(0).changes(), ElementsAre("optimizer.lr: 0.002, now 0.001"));
  EXPECT_THAT(manifest.amendments(1).changes(), ElementsAre("train.global_batch_size: 2, now 4"));
  EXPECT_THAT(manifest.amendments(2).changes(), ElementsAre(HasSubstr("data.url"), HasSubstr("00002.tar is new")));
  EXPECT_THAT(Contents(root / "run/report.html"), HasSubstr("optimizer.lr: 0.002, now 0.001"));

  // Each amending job dies before it has saved, and the next job is given no --amend.
  for (int step = 0; step < 8; ++step) {
    if (step % 2 == 0) {
      ASSERT_OK(TrainQuietly("broken", PlanAfter(step) + Arguments{"--amend", Until(step + 1)}));
      if (step > 0) fs::remove_all(Checkpoint("broken", step + 1));
    }
    const Arguments layout = {step < 4 ? "--nproc=2" : "--nproc=4", absl::StrCat("parallel.zero_stage=", step % 4)};
    ASSERT_OK(TrainQuietly("broken", PlanAfter(step) + layout + Arguments{Until(step + 1)}));
  }
  ExpectSameRun("broken", "run");

  // The fall back from damaged checkpoints goes back past two amendments.
  for (const int step : {4, 5, 6, 7, 8}) Put(Checkpoint("broken", step) / "part-00000.safetensors", "damaged");
  ASSERT_OK(TrainQuietly("broken", PlanAfter(8)));
  ExpectSameRun("broken", "run");
}

TEST_F(AmendTest, ReplayingTheRecordGivesTheSameBits) {
  for (const int step : {0, 2, 4, 6}) {
    const Arguments flags = {"--amend", Until(step + 2), "validation.samples=0", "grid.pictures=0"};
    ASSERT_THAT(Train("run", PlanAfter(step) + flags), Ends(0, "Saved"));
  }
  const Arguments replay = {"--replay", root / "run", "--output_dir", root / "again"};
  ASSERT_THAT(Execute("train", replay + Arguments{Until(5)}), Ends(0, "Amended after step 4"));
  ASSERT_THAT(Execute("train", {"--output_dir", root / "again"}), Ends(0, "Amended after step 6"));
  ExpectSameRun("again", "run");
  ASSERT_THAT(Execute("train", {From("run", 4), "--replay", root / "run", "--output_dir", root / "later"}),
              Ends(0, "Amended after step 4"));
  ExpectSameRun("later", "run");

  // A branch is a rollback: what the parent changed after that checkpoint is not its past.
  ASSERT_THAT(Execute("train", {From("run", 4), "--output_dir", root / "back"}), Ends(0, "Branched"));
  EXPECT_EQ(Metric(root / "back", "samples").at(8), 8 * 2);
  EXPECT_THAT(Contents(root / "back/events.jsonl"), AllOf(HasSubstr("now 0.001"), Not(HasSubstr("now 4"))));
}

TEST_F(AmendTest, AChangeNeedsTheFlagAndSomeKeysNeverChange) {
  ASSERT_OK(TrainQuietly("run", {Until(1)}));
  for (const char* change : {"optimizer.lr=1e-3", "ema.beta=0.5", "train.global_batch_size=3", "data.flip=false"})
    EXPECT_THAT(TrainQuietly("run", {change}), IsBadInput("Add --amend")) << change;
  EXPECT_THAT(TrainQuietly("run", {"data.url=" + data.tar(0).string()}), IsBadInput("add --amend"));
  for (const char* change : {"seed=4", "data.splits={train: 0.5 val: 0.5 test: 0}", "decoder.diffusion.timesteps=9"}) {
    EXPECT_THAT(TrainQuietly("run", {"--amend", change}), IsBadInput("neither --amend nor --from")) << change;
    EXPECT_THAT(TrainQuietly("branch", {From("run", 1), change}), IsBadInput("neither --amend nor --from")) << change;
  }
  EXPECT_FALSE(Exists(root / "run/amendments.textproto"));
  EXPECT_FALSE(Exists(root / "branch/checkpoints"));
  EXPECT_THAT(TrainQuietly("branch", {From("run", 7)}), IsBadInput("has kept the steps 1."));
  EXPECT_THAT(TrainQuietly("run", {From("run", 1)}), IsBadInput("did not branch from"));

  ASSERT_OK(TrainQuietly("branch", {From("run", 1), Until(2), "optimizer.lr=1e-3"}));
  EXPECT_THAT(TrainQuietly("branch", {From("run", 1), "optimizer.lr=1e-4"}), IsBadInput("Add --amend"));
  Put(Checkpoint("run", 1) / "part-00000.safetensors", "damaged");
  EXPECT_THAT(TrainQuietly("other", {From("run", 1)}), IsBadInput("is damaged"));
}

TEST_F(AmendTest, AnAmendmentThatWasNeverSavedCanBeTakenBack) {
  ASSERT_OK(TrainQuietly("whole", {Until(2)}));
  ASSERT_OK(TrainQuietly("run", {Until(1)}));
  ASSERT_OK(TrainQuietly("run", {Until(2), "--amend", "optimizer.lr=1"}));
  fs::remove_all(Checkpoint("run", 2));
  EXPECT_EQ(ChangesOf(RunEvents(root / "run")).size(), 1);
  EXPECT_THAT(TrainQuietly("run", {Until(2)}), IsBadInput("optimizer.lr: 1, now 0.002"));
  ASSERT_OK(TrainQuietly("run", {Until(2), "--amend"}));
  ExpectSameRun("run", "whole");
  EXPECT_TRUE(ReadManifest(Checkpoint("run", 2))->amendments().empty());
  EXPECT_TRUE(ChangesOf(RunEvents(root / "run")).empty());
}

TEST_F(AmendTest, AReplayKeepsTheSplitRuleAndTheLengthOfEachPhase) {
  const auto shards_up_to = [&](int last) {
    return absl::StrCat("data.url=", data.data().string(), "/{00000..0000", last, "}.tar");
  };
  const Arguments plan = {"train.steps=", "data.split_rule.whole_files=true",
                          "data.splits={train: 0.99 val: 0.01 test: 0}"};
  ASSERT_OK(TrainQuietly("run", plan + Arguments{shards_up_to(0), "train.epochs=3", Until(3)}));
  const Arguments last = plan + Arguments{shards_up_to(2), "train.epochs=1"};
  ASSERT_OK(TrainQuietly("run", last + Arguments{"--amend"}));
  ASSERT_EQ(Metric(root / "run").size(), 4);
  ASSERT_OK(TrainQuietly("again", last + Arguments{"--replay=" + (root / "run").string()}));
  ExpectSameRun("again", "run");
  EXPECT_THAT(InheritedConfig({.replay = root / "run"})->value().data().split_rule().whole_files(), ElementsAre(true));
}

TEST_F(AmendTest, AReplayStopsIfFilesWereAddedInPlace) {
  fs::rename(data.tar(2), root / "later.tar");
  ASSERT_OK(TrainQuietly("run", {Until(1), "data.url=" + data.tar(0).string()}));
  ASSERT_OK(TrainQuietly("run", {Until(2), "--amend"}));
  fs::rename(root / "later.tar", data.tar(2));
  ASSERT_OK(TrainQuietly("run", {Until(3), "--amend"}));
  EXPECT_THAT(TrainQuietly("again", {"--replay=" + (root / "run").string()}),
              IsBadInput("not what it was until step 2"));
}

TEST_F(AmendTest, AReplayOfAFineTuneStartsFromTheSameCheckpoint) {
  ASSERT_OK(TrainQuietly("base", {Until(1)}));
  ASSERT_THAT(Train("tuned", {"train.steps=1", "train.init_from=" + (root / "base").string()}), Ends(0, "step_1"));
  ASSERT_OK(TrainQuietly("base", {Until(2)}));
  ASSERT_THAT(Execute("train", {"--replay", root / "tuned", "--output_dir", root / "again"}),
              Ends(0, "base/checkpoints/step_1"));
  ExpectSameRun("again", "tuned");
}

TEST_F(AmendTest, TheBestCheckpointOutlivesAChangeOfTheMetric) {
  const Arguments options = {"validation={samples: 2 every_steps: 1}", "checkpoint={keep_best: true keep_last: 1}"};
  ASSERT_OK(TrainQuietly("run", options + Arguments{Until(2)}));
  const Path best = fs::canonical(root / "run/best");
  ASSERT_OK(TrainQuietly("run", options + Arguments{Until(5), "--amend", "ema.enabled=false"}));
  EXPECT_TRUE(Exists(best));
  const std::map<int, double> losses = Metric(root / "run", "val_loss");
  const int lowest = std::ranges::min_element(losses, {}, [](const auto& entry) { return entry.second; })->first;
  EXPECT_TRUE(IsSameFile(root / "run/best", Checkpoint("run", lowest)));
}

TEST_F(AmendTest, ARecipeGoesOnWithEachStagesOwnConfig) {
  Put(root / "recipe.txt", absl::Substitute(R"(
      all { data { url: "$0" image_size: 8 } train { global_batch_size: 2 steps: 1 } validation { samples: 0 } grid { pictures: 0 } }
      stage { name: "vae" config { vae { discrete { num_tokens: 2 codebook_dim: 4 hidden_dim: 2 num_layers: 1 } } } }
      stage { name: "decoder" config { encoder { vae: "stage:vae" } decoder { latent { stride: 2 }
              unet { dim: 8 dim_mults: [1] channels: 4 resnet_groups: 2 num_resnet_blocks: 0 attn_heads: 1 } } } })",
                                            data.data().string()));
  const auto train = [&](const std::string& run, const Arguments& more) {
    return Execute("train", Arguments{"--output_dir", root / run} + more);
  };
  EXPECT_THAT(train("all", {"--amend"}), Ends(2, "holds no run"));
  ASSERT_THAT(train("all", {"--config", root / "recipe.txt"}), Ends(0, "Stage decoder"));
  EXPECT_THAT(train("all/vae", {"train.steps=2"}), Ends(2, "more steps would change them"));
  EXPECT_THAT(train("all", {"--amend", "train.steps=2", "optimizer.lr=1"}), Ends(2, "vae:train.steps=1,"));
  ASSERT_THAT(train("all", {"--amend", "--stage=decoder", "train.steps=2", "optimizer.lr=0.01"}), Ends(0, "Amended"));
  ASSERT_THAT(train("all/decoder", {"--amend", "train.steps=4", Until(3), "optimizer.lr=0.02"}), Ends(0, "Amended"));
  ASSERT_THAT(train("all", {}), Ends(0, "decoder/checkpoints/step_4"));
  EXPECT_EQ(Metric(root / "all/decoder", "lr").at(4), 0.02);
  EXPECT_FALSE(Exists(root / "all/vae/amendments.textproto"));
  EXPECT_THAT(train("sweep", {"--config", root / "all/decoder/resolved_config.textproto", Until(1)}), Ends(0, "Saved"));
}

TEST_F(AmendTest, AnEmaThatIsTurnedOnStartsFromTheWeights) {
  ASSERT_OK(TrainQuietly("run", {Until(2), "ema.enabled=false"}));
  ASSERT_OK(TrainQuietly("run", {Until(3), "--amend", "ema.update_every=100"}));
  const TensorMap before = SavedState(Checkpoint("run", 2));
  const TensorMap after = SavedState(root / "run");
  for (const auto& [name, tensor] : before) {
    if (name.starts_with("weights/")) EXPECT_TRUE(after.at("ema/" + name.substr(8)).equal(tensor)) << name;
  }
  ASSERT_OK(TrainQuietly("run", {Until(4), "--amend", "ema.enabled=false"}));
  EXPECT_EQ(SavedState(root / "run").size(), before.size());
}

TEST_F(AmendTest, ARunOfTheReleaseCanBeAmended) {
  const Path stored = "dalle2/tests/testdata/release/decoder";
  for (const char* name : {"manifest.textproto", "part-00000.safetensors"})
    Put(Checkpoint("run", 2) / name, Contents(stored / "checkpoints/step_2" / name));
  const auto resume = [&](const std::string& run, const ShardSet& shards, const Arguments& more) {
    const Arguments urls = {"data.url=" + shards.data().string(),
                            "data.image_embeddings_url=" + shards.embeddings().string(), Until(3)};
    return TrainOnThreads(stored / "resolved_config.textproto", root / run, urls + more);
  };
  // The loss of the next step is taken before its update, so it shows that the weights and the samples are the same.
  ASSERT_OK(resume("branch", data, {From("run", 2), "optimizer.lr=1e-3"}));
  EXPECT_NEAR(Metric(root / "branch").at(3), Metric(stored).at(3), 1e-4 * Metric(stored).at(3));
  EXPECT_DOUBLE_EQ(Metric(root / "branch", "lr").at(3), Metric(stored, "lr").at(3) / 2);

  const ShardSet grown(5, 7);
  EXPECT_THAT(resume("run", grown, {}), IsBadInput("add --amend"));
  ASSERT_OK(resume("run", grown, {"--amend", "train.global_batch_size=4"}));
  EXPECT_EQ(Metric(root / "run", "samples").at(3), 2 * 6 + 4);
}

TEST_F(AmendTest, TheFirstFormatOfTheRecordIsRead) {
  const Amendments amendments = ReadAmendments("dalle2/tests/testdata/amendments_1", std::nullopt).value();
  ASSERT_EQ(amendments.size(), 1);
  EXPECT_EQ(amendments[0].step(), 2);
  EXPECT_EQ(amendments[0].before().optimizer().lr(), 0.002);
  EXPECT_EQ(amendments[0].after().optimizer().lr(), 0.001);
  Put(root / "run/amendments.textproto", "format: 2 unheard_of: 1");
  EXPECT_THAT(ReadAmendments(root / "run", std::nullopt).status(), IsBadInput("Use a newer dalle2"));
}

}  // namespace
}  // namespace dalle2
