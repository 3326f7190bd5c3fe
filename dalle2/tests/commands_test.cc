// `train` and `sample` as a user meets them.

#include <csignal>

#include "absl/strings/str_replace.h"
#include "absl/strings/substitute.h"
#include "dalle2/io/image/image.h"
#include "dalle2/testing/files.h"
#include "dalle2/testing/recording.h"
#include "dalle2/testing/status.h"
#include "dalle2/testing/web_server.h"
#include "dalle2/tests/runs.h"

namespace dalle2 {
namespace {

using ::testing::AllOf;
using ::testing::ElementsAre;
using ::testing::Key;
using ::testing::Not;
using TrainTest = RunTest;

TEST_F(TrainTest, EachMistakeExitsWithTwoAndIsNamedOnce) {
  const std::vector<std::pair<Arguments, std::string>> cases = {
      {{"--max_step=3"}, "Did you mean --max_steps?"},
      {{"--nproc=two"}, "--nproc takes a value of type int32"},
      {{"--max_steps"}, "--max_steps needs a value"},
      {{"--output_dir="}, "--output_dir is empty"},
      {{"--optimizer.lr=1"}, "A config key takes no dashes"},
      {{"--learning_rate=1"}, "Did you mean optimizer.lr? A config key takes no dashes"},
      {{"--resume"}, "resumes by itself"},
      {{"--config=nowhere.json"}, "cannot read nowhere.json"},
      {{"--config=decoder_46px"}, "Did you mean decoder_64px?"},
      {{"--output_dir", root / "tiny.textproto/run"}, "--output_dir: cannot create"},
      {{"optimiser.lr=1", "--nproc=2"}, "Did you mean optimizer.lr?"},
      {{"data.url=nowhere", "--nproc=2"}, "data.url: cannot read nowhere"},
      {{"prior.net.dim=8"}, "for another kind of model"},
      {{"--stage=a"}, "not a recipe"},
      {{"data.image_size=7"}, "data.image_size is 7"},
      {{"data.splits.val=0.5"}, "add up to 1.35"},
      {{"decoder.unet.image_embed_dim=512", "--nproc=2"}, "img_emb_00000.npy has shape (7, 216)"},
      {{"--nproc=3", "train.global_batch_size=2"}, "no sample for some of 3 ranks"},
      {{"train.device=cuda", "--nproc=2"}, "train.device is cuda, but"},
      {{"parallel.require_efa=true", "train.device=cpu"}, "only NCCL can use EFA"},
  };
  for (const auto& [arguments, message] : cases) {
    const Finished finished = RunForked(TrainCommand("run", arguments), {{"CUDA_VISIBLE_DEVICES", ""}});
    EXPECT_THAT(finished, Ends(2, message));
    EXPECT_EQ(finished.output.find("error:"), finished.output.rfind("error:")) << finished.output;
  }
  EXPECT_THAT(Train("run", {"--max_steps=1"}), Ends(0, "Saved")) << "the failed starts left nothing in the way";
}

TEST_F(TrainTest, AnotherRunsFolderIsLeftAlone) {
  ASSERT_THAT(Train("run", {"--max_steps=2"}), Ends(0, ""));
  const std::string metrics = Contents(root / "run/metrics.jsonl");
  const std::string config = Contents(root / "run/resolved_config.textproto");
  EXPECT_THAT(Train("run", {"optimizer.lr=0.5"}), Ends(2, "optimizer.lr: 0.002, now 0.5"));
  EXPECT_THAT(Train("run", {"data.url=" + data.tar(0).string()}), Ends(2, "00001.tar is gone"));
  EXPECT_THAT(Train("run", {"--max_steps=2"}), Ends(0, "No step is left"));
  EXPECT_EQ(Contents(root / "run/metrics.jsonl"), metrics);
  EXPECT_EQ(Contents(root / "run/resolved_config.textproto"), config);

  // The resolved config is a config, and the data may move.
  std::filesystem::rename(data.data(), root / "moved");
  EXPECT_THAT(
      Train("run", {"--config", root / "run/resolved_config.textproto", "data.url=" + (root / "moved").string()}),
      Ends(0, "step 12/12"));

  Put(root / "foreign/metrics.jsonl", "{\"step\": 1}\n");
  EXPECT_THAT(Train("foreign"), Ends(2, "holds results"));
}

TEST_F(TrainTest, TwoJobsCannotShareAFolderAndADeadRankEndsItsJob) {
  Process job(TrainCommand("run", {"train.steps=1000000", "--nproc=2"}));
  ASSERT_TRUE(Eventually([&] { return absl::StrContains(job.Output(), "step 1/"); }));
  EXPECT_THAT(Train("run"), Ends(2, "another job is writing"));
  kill(job.Children().at(1), SIGKILL);
  EXPECT_THAT(job.Wait(), Ends(1, "local rank 1"));
}

TEST_F(TrainTest, ALossThatIsNotFiniteIsNeverSaved) {
  const Arguments options = {"optimizer.lr=1e30", "checkpoint.every_steps=1", "validation.samples=0",
                             "grid.pictures=0"};
  EXPECT_THAT(Train("short", options), Ends(1, "step 12 is not saved"));
  EXPECT_THAT(Train("long", options + Arguments{"train.steps=1000", "--nproc=2"}),
              Ends(1, "not finite in the last 20 steps"));
  for (const char* run : {"short", "long"}) {
    EXPECT_THAT(ListFolder(root / run / "checkpoints").value(), ElementsAre("step_1"));
    EXPECT_TRUE(std::isfinite(Metric(root / run).at(1)));
    EXPECT_TRUE(std::isnan(Metric(root / run).at(2)));
  }
}

TEST_F(TrainTest, AJsonConfigKeepsItsGlobalBatchOnFewerRanks) {
  Put(root / "decoder.json", absl::Substitute(R"({
    "decoder": {"unets": [{"dim": 8, "dim_mults": [1], "image_embed_dim": 216, "attn_heads": 1}], "image_sizes": [4], "timesteps": 4},
    "data": {"webdataset_base_url": "$0/{}.tar", "embeddings_url": "$1", "shard_width": 5, "batch_size": 2,
             "splits": {"train": 1, "val": 0, "test": 0}},
    "train": {"epochs": 2, "find_unused_parameters": true}, "evaluate": {}, "tracker": {"log": {"log_type": "console"}, "save": []}})",
                                              data.data().string(), data.embeddings().string()));
  const Arguments json = {"--config", root / "decoder.json"};
  EXPECT_THAT(Train("run", json + Arguments{"--nproc=2", "--max_steps=3"}),
              AllOf(Ends(0, "An epoch has 21 samples"), Ends(0, "train.find_unused_parameters has no effect")));
  EXPECT_THAT(Train("run", json), Ends(0, "11 steps of 4 samples"));
  EXPECT_THAT(Metric(root / "run", "samples"), ElementsAre(std::pair(3, 12), std::pair(10, 40), std::pair(11, 44)));
  EXPECT_TRUE(Exists(root / "run/samples/step_11.png"));
}

TEST_F(TrainTest, ADecoderLearnsInTheUsersFolder) {
  const Arguments demo = {CommandPath("train"),
                          "--config=configs/shapes_decoder.textproto",
                          "train.steps=120",
                          "train.global_batch_size=8",
                          "data.image_size=8",
                          "train.threads=1",
                          "validation={every_steps: 40 samples: 64}",
                          "grid.pictures=3"};
  ASSERT_THAT(Process(demo, {{"BUILD_WORKING_DIRECTORY", root}}).Wait(), Ends(0, "samples/s"));
  const std::map<int, double> loss = Metric(root / "runs/shapes_decoder", "val_loss");
  EXPECT_THAT(loss, ElementsAre(Key(40), Key(80), Key(120)));
  EXPECT_LT(loss.at(120), 0.7 * loss.at(40));
  const Image grid = DecodeImage(Contents(root / "runs/shapes_decoder/samples/step_120.png")).value();
  EXPECT_EQ(grid.width, 3 * 66 + 2);
  EXPECT_EQ(grid.height, 2 * 66 + 2);
}

TEST_F(TrainTest, TheClockCanSaveAndValidate) {
  ASSERT_THAT(
      Train("run", {"--nproc=2", "--max_steps=3", "checkpoint.every_seconds=1e-6", "validation.every_seconds=1e-6"}),
      Ends(0, ""));
  EXPECT_THAT(ListFolder(root / "run/checkpoints").value(), ElementsAre("step_1", "step_2", "step_3"));
  EXPECT_THAT(Metric(root / "run", "val_loss"), ElementsAre(Key(1), Key(2), Key(3)));
}

TEST_F(TrainTest, AWebServerAndACommandGiveTheLocalRunAndNoSecretIsKept) {
  ASSERT_THAT(Train("local"), Ends(0, ""));
  WebServer server;
  for (int shard = 0; shard < 3; ++shard) {
    for (const Path& file : {data.tar(shard), data.npy(shard)})
      server.Put("/" + file.filename().string(), Contents(file));
  }
  const std::map<std::string, Arguments> places = {
      {"web", {"data.url=" + server.url() + "/{00000..00002}.tar?key=hunter2", "data.image_embeddings_url="}},
      {"pipe", {"data.url=pipe:TOKEN=hunter2 cat " + (data.data() / "{00000..00002}.tar").string()}}};
  server.Expect({WebServer::Fault::kCutInHalf, WebServer::Fault::kBusy, WebServer::Fault::kCutInHalf,
                 WebServer::Fault::kCutInHalf});
  for (const auto& [run, options] : places) {
    EXPECT_THAT(Train(run, options + Arguments{"--max_steps=5"}), AllOf(Ends(0, "Saved"), Not(Ends(0, "hunter2"))));
    ASSERT_THAT(Train(run, options), Ends(0, "Resuming"));
    EXPECT_TRUE(SameBits(SavedState(root / run), SavedState(root / "local")));
    EXPECT_THAT(Process({"grep", "-r", "hunter2", root / run}).Wait(), Ends(1, ""));
  }
}

TEST_F(TrainTest, HelpAndDryRunTouchNothing) {
  EXPECT_THAT(Train("run", {"--help"}), AllOf(Ends(0, "--nproc"), Not(Ends(0, "flagfile"))));
  EXPECT_THAT(Train("run", {"--version"}), Ends(0, "LibTorch 2.10.0"));
  EXPECT_THAT(Train("run", {"--dry_run", "data.url=s3://bucket/{0..9}.tar"}), Ends(0, "parameters: "));
  EXPECT_FALSE(Exists(root / "run"));
}

class SampleTest : public RunTest {
 protected:
  Finished Sample(const Arguments& more) const {
    return Execute("sample", Arguments{"--checkpoint", root / "run", "--out", root / "out.npy"} + more);
  }
  at::Tensor Pictures(const Arguments& more) const {
    EXPECT_THAT(Sample(more), Ends(0, "Wrote"));
    return LoadNpy(root / "out.npy");
  }
};

TEST_F(SampleTest, APictureDependsOnItsSeedAndNotOnTheBatch) {
  ASSERT_THAT(Train("run"), Ends(0, ""));
  const Arguments base = {"--image_embeds", data.npy(0), "--steps=50"};
  const at::Tensor pictures = Pictures(base);
  EXPECT_THAT(pictures.sizes(), ElementsAre(7, 3, 8, 8));
  EXPECT_TRUE(Close(Pictures(base + Arguments{"--batch_size=3"}), pictures, 1e-4));
  for (const char* other : {"--seed=1", "--no_ema", "--cond_scale=1", "--steps=5"}) {
    EXPECT_FALSE(Close(Pictures(base + Arguments{other}), pictures, 1e-4)) << other;
  }
  ASSERT_THAT(Sample(base + Arguments{"--out", root / "folder"}), Ends(0, ""));
  Image last = DecodeImage(Contents(root / "folder/00006.png")).value();
  EXPECT_TRUE(Close(at::from_blob(last.pixels.data(), {8, 8, 3}, at::kByte).permute({2, 0, 1}) / 255.0, pictures[6],
                    0.51 / 255, 1));

  EXPECT_THAT(Sample({}), Ends(2, "needs --image_embeds"));
  EXPECT_THAT(Sample({"--image_embeds", SaveNpy(root / "e.npy", at::ones({2, 5}))}), Ends(2, "has shape (2, 5)"));
  EXPECT_THAT(Sample(base + Arguments{"--init_noise", SaveNpy(root / "n.npy", at::ones({2, 3, 8, 8}))}),
              Ends(2, "must agree"));
  EXPECT_THAT(Sample(base + Arguments{"--steps=51"}), Ends(2, "at most"));
  EXPECT_THAT(Sample(base + Arguments{"--checkpoint", root}), Ends(2, "holds no checkpoint"));
}

// testdata/format_1 is a run that format 1 stored, and what it drew. Every later build must open it.
TEST_F(SampleTest, AFormatOneCheckpointDrawsAndResumes) {
  const Path stored = "dalle2/tests/testdata/format_1";
  const Path checkpoint = "checkpoints/step_2";
  for (const char* name : {"manifest.textproto", "part-00000.safetensors"})
    Put(root / "run" / checkpoint / name, Contents(stored / checkpoint / name));
  EXPECT_TRUE(Close(Pictures({"--image_embeds", stored / "embeds.npy"}), LoadNpy(stored / "pictures.npy"), 1e-4));
  ASSERT_THAT(Train("run", {"--config", stored / "config.textproto"}), Ends(0, "Resuming"));
  for (const auto& [step, loss] : Metric(root / "run")) EXPECT_NEAR(loss, Metric(stored).at(step), 1e-4 * loss);
  EXPECT_THAT(Metric(root / "run"), ElementsAre(Key(3), Key(4)));

  const Path manifest = root / "run/checkpoints/step_4/manifest.textproto";
  Put(manifest, absl::StrReplaceAll(Contents(manifest), {{"format 1,", "format 99,"}}));
  EXPECT_THAT(Train("run", {"--config", stored / "config.textproto"}), Ends(2, "Use a newer dalle2"));
}

}  // namespace
}  // namespace dalle2
