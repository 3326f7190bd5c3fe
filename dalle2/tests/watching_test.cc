// Scores, stopping and trackers, through the commands.

#include <set>

#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "dalle2/checkpoint/checkpoint.h"
#include "dalle2/metrics/dinov2.h"
#include "dalle2/metrics/inception.h"
#include "dalle2/metrics/lpips.h"
#include "dalle2/testing/files.h"
#include "dalle2/testing/recording.h"
#include "dalle2/testing/status.h"
#include "dalle2/testing/web_server.h"
#include "dalle2/tests/runs.h"
#include "dalle2/tracking/pictures.h"
#include "dalle2/tracking/run_events.h"

namespace dalle2 {
namespace {

using testing::AllOf;
using testing::HasSubstr;
using testing::Not;

Path WeightsOf(Module&& network) {
  Path folder = NewFolder();
  TensorMap weights = BindReluWeights(network.Parameters());
  std::erase_if(weights, [](const auto& entry) { return entry.first.starts_with("lin"); });
  CHECK_EQ(WriteSafetensors(folder / "model.safetensors", weights), absl::OkStatus());
  return folder;
}

Path TinyDinov2() {
  Path folder = WeightsOf(Dinov2({8, 1, 2, 32, 56, 112, 1e-6}));
  Put(folder / "config.json",
      R"({"model_type": "dinov2", "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "patch_size": 56, "image_size": 112})");
  return folder;
}

class WatchingTest : public RunTest {
 protected:
  explicit WatchingTest(const std::string& family = "decoder") : RunTest(family) {}

  Arguments Dino() const {
    return {"evaluate.cache_dir=" + (root / "cache").string(), "evaluate.fd_dinov2.model=" + dinov2.string()};
  }

  Arguments AllScores() const {
    return Dino() + Arguments{"evaluate.fid.feature=64",
                              "evaluate.kid={feature: 64 subsets: 3 subset_size: 3}",
                              "evaluate.inception_score={feature: 64 splits: 2}",
                              "evaluate.inception=" + WeightsOf(Inception()).string(),
                              "evaluate.lpips.net_type=squeeze",
                              "evaluate.lpips.weights=" +
                                  (WeightsOf(Lpips(EvaluateConfig::Lpips::squeeze)) / "model.safetensors").string(),
                              "evaluate.clip_score.clip=" + TinyClip("judge").string()};
  }

  static nlohmann::json Evaluate(const Arguments& arguments) {
    const Finished finished = Execute("evaluate", arguments + Arguments{"--json"});
    EXPECT_THAT(finished, Ends(0, "{"));
    const size_t start = finished.output.find("{\n");
    return nlohmann::json::parse(finished.output.substr(start, finished.output.rfind('}') + 1 - start));
  }

  const Path dinov2 = TinyDinov2();
  const Arguments scores = {"fid", "kid", "inception_score", "lpips", "clip_score", "fd_dinov2"};
};

TEST_F(WatchingTest, ScoresAreTheSameOnTwoRanksAndInEvaluate) {
  const Arguments common = {"train.steps=4", "data.image_size=18", "data.splits={train: 0.5 val: 0.5 test: 0}"};
  const Arguments options = common + AllScores() + Arguments{"evaluate.samples=7", "checkpoint.every_steps=3"};
  ASSERT_THAT(Train("one", options), Ends(0, "fid is taken on 7 images, which is too few"));
  CopyRun(root / "one", root / "two", 3);
  ASSERT_THAT(Train("two", options + Arguments{"--nproc=2", "evaluate.cache_dir=" + (root / "other").string()}),
              Ends(0, ""));
  const nlohmann::json later = Evaluate({"--checkpoint", root / "one", "--nproc=2", "parallel.zero_stage=3"});
  for (const std::string& name : scores) {
    const double expected = Metric(root / "one", name).at(4);
    EXPECT_NE(expected, 0) << name;
    EXPECT_NEAR(Metric(root / "two", name).at(4), expected, 1e-3 * std::abs(expected)) << name;
    EXPECT_NEAR(later.at(name), expected, 1e-3 * std::abs(expected)) << name;
  }
  const std::string described = Execute("inspect", {"--checkpoint", root / "one", "--json"}).output;
  for (const char* name : {"val_loss", "val_loss_ema"}) {
    EXPECT_NEAR(later.at(name), Metric(root / "one", name).at(4), 1e-5) << name;
    EXPECT_EQ(nlohmann::json::parse(described).front().at(name), Metric(root / "one", name).at(4)) << name;
  }
  EXPECT_EQ(later.at("networks").size(), scores.size());
  EXPECT_EQ(later.at("networks").at("fd_dinov2"), dinov2.string());
  EXPECT_NEAR(Evaluate({"--checkpoint", root / "one", "--no_ema", "--metrics=none"}).at("val_loss"),
              Metric(root / "one", "val_loss").at(4), 1e-5);
  ASSERT_THAT(Train("unscored", common), Ends(0, ""));
  EXPECT_TRUE(SameBits(SavedState(root / "unscored"), SavedState(root / "one")));
}

TEST_F(WatchingTest, FoldersArePairedByNameAndRealFeaturesAreCached) {
  for (int i = 0; i < 5; ++i) {
    const at::Tensor picture = Pattern(absl::StrCat(i), {3, 18, 18}).abs();
    ASSERT_OK(WritePicture(root / "real" / absl::StrCat(i, ".png"), picture));
    ASSERT_OK(WritePicture(root / "same" / absl::StrCat(i, ".PNG"), picture, {{"prompt", "a square"}}));
    ASSERT_OK(WritePicture(root / "dark" / absl::StrCat(i + 2, ".png"), picture / 2,
                           {{"prompt", absl::StrCat(i, " squares")}}));
  }
  const Arguments real = Arguments{"--real", root / "real", "data.index_dir=" + root.string()} + AllScores();
  const nlohmann::json same = Evaluate(real + Arguments{"--generated", root / "same"});
  for (const char* name : {"fid", "lpips", "fd_dinov2"}) EXPECT_NEAR(same.at(name), 0, 1e-6) << name;

  const Path cache = root / "cache" / ListFolder(root / "cache")->at(0);
  const auto written = std::filesystem::last_write_time(cache);
  const nlohmann::json dark = Evaluate(real + Arguments{"--generated", root / "dark"});
  EXPECT_EQ(std::filesystem::last_write_time(cache), written);
  EXPECT_GT(dark.at("fid"), 0.01);
  std::string bytes = Contents(cache);
  bytes[bytes.size() / 2] ^= 64;
  Put(cache, bytes);
  const nlohmann::json two = Evaluate(real + Arguments{"--generated", root / "dark", "--nproc=2"});
  EXPECT_NE(Contents(cache), bytes);
  for (const std::string& name : scores)
    EXPECT_NEAR(two.at(name), dark.at(name), 1e-4 * std::abs(dark[name].get<double>())) << name;

  EXPECT_THAT(Execute("evaluate", real + Arguments{"--generated", root / "real", "--metrics=clip_score"}),
              Ends(2, "clip_score needs captions"));
  EXPECT_THAT(Execute("evaluate", real + Arguments{"--generated", root / "same", "--metrics=fdi"}),
              Ends(2, "no metric"));
  EXPECT_THAT(Execute("evaluate", {"--generated", root / "same"}), Ends(2, "Give --real"));
}

TEST_F(WatchingTest, StagesOnStoredEmbeddingsAreScoredWithTheirOwnClip) {
  const std::string clip = TinyClip();
  const Arguments of_clip = {"data.url=" + data.data().string(), "encoder.clip=" + clip};
  ASSERT_THAT(Execute("embed", of_clip + Arguments{"--out", root / "rows"}), Ends(0, ""));
  const Arguments common = {"train.steps=1", "data.splits={train: 0.5 val: 0.5 test: 0}",
                            "data.image_embeddings_url=" + (root / "rows").string()};
  ASSERT_THAT(Train("decoder", common + Arguments{"decoder.unet.image_embed_dim=8"}), Ends(0, ""));
  Put(root / "prior.textproto",
      "prior {net {dim: 8 depth: 1} condition_on_text_encodings: false sampler {steps: 2}} train {steps: 1 "
      "global_batch_size: 2}");
  ASSERT_THAT(Execute("train", {"--config", root / "prior.textproto", "--output_dir", root / "prior",
                                "data.url=" + (root / "rows").string()}),
              Ends(0, ""));
  const nlohmann::json both =
      Evaluate({"--checkpoint", absl::StrCat((root / "prior").string(), ",", (root / "decoder").string()),
                "--metrics=clip_score", "evaluate.samples=3", "encoder.offline=true"});
  EXPECT_EQ(both.at("pictures"), 3);
  EXPECT_EQ(both.at("networks").at("clip_score"), clip);
}

class WatchingImagenTest : public WatchingTest {
 protected:
  WatchingImagenTest() : WatchingTest("imagen") {}
};

TEST_F(WatchingImagenTest, StagesAreScoredTogether) {
  const Arguments more = {"train.steps=2", "data.splits={train: 0.5 val: 0.5 test: 0}"};
  ASSERT_THAT(Train("base", more), Ends(0, ""));
  ASSERT_THAT(Train("large", AsFamily("elucidated") + more), Ends(0, ""));
  const Arguments options = Dino() + Arguments{"evaluate.samples=5", "--checkpoint"};
  const nlohmann::json both =
      Evaluate(options + Arguments{absl::StrCat((root / "base").string(), ",", (root / "large").string())});
  EXPECT_EQ(both.at("pictures"), 5);
  EXPECT_NE(both.at("fd_dinov2"), Evaluate(options + Arguments{root / "large"}).at("fd_dinov2"));
}

TEST_F(WatchingTest, AMissingNetworkIsNamedBeforeTheFirstStepAndCanBeFetched) {
  WebServer server;
  server.Put("/model.safetensors", Contents(WeightsOf(Lpips(EvaluateConfig::Lpips::squeeze)) / "model.safetensors"));
  const Environment home = {{"TORCH_HOME", root / "torch"}};
  const Arguments lpips = {"evaluate.lpips.net_type=squeeze",
                           "evaluate.lpips.weights=" + server.url() + "/model.safetensors", "encoder.offline=true"};
  const Arguments train = TrainCommand("run", lpips + Arguments{"data.image_size=18", "train.steps=1"});
  EXPECT_THAT(Process(train, home).Wait(),
              AllOf(Ends(2, "login node, run `dalle2 convert fetch`"), Not(Ends(2, "step 1"))));
  ASSERT_THAT(Execute("convert", Arguments{"fetch"} + lpips, home), Ends(0, "torch/hub/checkpoints/"));
  EXPECT_THAT(Process(train, home).Wait(), Ends(0, "lpips 0."));
  EXPECT_THAT(Train("refused", lpips), Ends(2, "at least 17 pixels"));
  EXPECT_THAT(Train("refused", {"evaluate.fid.feature=100"}), Ends(2, "Give 64, 192"));
  EXPECT_THAT(Execute("train", {"--dry_run", "evaluate.fid={}"}), Ends(0, ""))
      << "in a recipe it goes to the stages that draw";
  EXPECT_THAT(Execute("train", {"--dry_run", "prior:evaluate.fid={}"}), Ends(2, "another kind of model"));
  EXPECT_THAT(Train("refused", {"stopping.metric=fid"}), Ends(2, "Give one of val_loss, val_loss_ema"));
}

TEST_F(WatchingTest, TheLossIsSplitByNoiseLevel) {
  // The image is the harder to tell, the more noise there is.
  ASSERT_THAT(Train("run", {"data={url: 'builtin:shapes' image_size: 8}",
                            "decoder.unet.image_embed_dim=", "decoder.sampler.cond_scale=1",
                            "decoder.diffusion={prediction: x_start learned_variance: false}", "optimizer.lr=0.02",
                            "train.steps=60", "validation={samples: 200 every_steps: 0}"}),
              Ends(0, ""));
  for (const std::string name : {"val_loss", "val_loss_ema"}) {
    const auto part = [&](int quarter) { return Metric(root / "run", absl::StrCat(name, "_noise_", quarter)).at(60); };
    EXPECT_LT(part(1), part(3));
    EXPECT_LT(part(2), part(4));
    EXPECT_NEAR((part(1) + part(2) + part(3) + part(4)) / 4, Metric(root / "run", name).at(60), part(4) / 10);
  }
}

TEST_F(WatchingTest, PlateausAndPatienceSurviveAResume) {
  // No gain is large enough but the first, at step 2.
  const Arguments options = {
      "train.steps=100", "optimizer={lr: 0.001}", "validation.every_steps=2",
      "stopping={min_change: 0.9 patience: 7 plateau {patience: 2 cooldown: 1 factor: 0.5 min_lr: 3e-4}}"};
  ASSERT_THAT(Train("whole", options),
              AllOf(Ends(0, "not improved since step 2, so the run ends early"), Ends(0, "step_16.png")));
  const std::map<int, double> rates = Metric(root / "whole", "lr");
  ASSERT_EQ(rates.size(), 16);
  for (const auto& [step, rate] : rates) EXPECT_DOUBLE_EQ(rate, step <= 6 ? 1e-3 : step <= 12 ? 5e-4 : 3e-4) << step;
  for (const char* stop : {"--max_steps=5", "--max_steps=6", "--max_steps=13", "--max_steps=99"})
    ASSERT_THAT(Train("parts", options + Arguments{stop}), Ends(0, ""));
  EXPECT_EQ(Metric(root / "parts", "lr"), rates);
  EXPECT_TRUE(SameBits(SavedState(root / "parts"), SavedState(root / "whole")));
  EXPECT_THAT(Train("parts", options), Ends(0, "No step is left"));
  EXPECT_THAT(Train("parts", options + Arguments{"stopping.patience=8", "--nproc=2"}), Ends(0, "step_18."));
  EXPECT_THAT(Contents(root / "parts/report.html"),
              AllOf(HasSubstr("Restarts: 5."), HasSubstr("learning rate is now 0.5 of")));
}

TEST_F(WatchingTest, TheBestByAScoreIsKept) {
  const Arguments options =
      Dino() + Arguments{"evaluate.every_steps=1", "stopping.metric=fd_dinov2", "optimizer.lr=0.1",
                         "checkpoint={every_steps: 5 keep_last: 1 keep_best: true}"};
  ASSERT_THAT(Train("run", options + Arguments{"--max_steps=7"}), Ends(0, ""));
  ASSERT_THAT(Train("run", options + Arguments{"--nproc=2"}), Ends(0, ""));
  const std::map<int, double> values = Metric(root / "run", "fd_dinov2");
  const auto [best, value] = *std::ranges::min_element(values, {}, [](const auto& entry) { return entry.second; });
  ASSERT_GT(value, 0);
  ASSERT_LT(best, 12);
  EXPECT_EQ(Evaluate({"--checkpoint", root / "run/best"}).at("step"), best);
}

// A transformer's steps are the shortest.
class LongProfileTest : public RunTest {
 protected:
  LongProfileTest() : RunTest("dit") {}
};

TEST_F(LongProfileTest, TheProfilerStopsAt200StepsAndChangesNothing) {
  const Arguments options = {"train.steps=900", "validation.every_steps=0", "log.every_steps=50", "--nproc=2"};
  EXPECT_THAT(Train("profiled", options + Arguments{"--flops_profiler", "--trace", root / "trace.json"}),
              AllOf(Ends(0, "over 195 steps of 3 samples"), Ends(0, "utilisation")));
  ASSERT_THAT(Train("plain", options + Arguments{"--max_steps=200"}), Ends(0, ""));
  EXPECT_TRUE(SameBits(SavedState(root / "profiled"), SavedState(root / "plain")));
  std::map<std::string, int> spans;
  const auto trace = nlohmann::json::parse(Contents(root / "trace.json"));
  for (const auto& event : trace.at("traceEvents"))
    ++spans[absl::StrCat(event["cat"].get<std::string>(), " ", event["name"].get<std::string>())];
  for (const char* name : {"step step", "data data", "backward transformer_blocks.1", "optimizer optimizer"})
    EXPECT_EQ(spans[name], 200) << name;
  EXPECT_THAT(Train("refused", {"--trace=x"}), Ends(2, "needs --flops_profiler"));
}

TEST_F(WatchingTest, TheProfilersOperationsAddUp) {
  const Finished done = Train("run", {"--flops_profiler", "--max_steps=3"});
  ASSERT_THAT(done, Ends(0, "A step queues "));
  const auto number_in = [](std::string_view text) { return std::stol(absl::StrReplaceAll(text, {{",", ""}})); };
  const std::vector<std::string> lines = absl::StrSplit(done.output.substr(done.output.find("\nBlock ") + 1), '\n');
  const size_t column = lines[0].find("Operations");
  int64_t of_blocks = 0;
  size_t row = 1;
  for (; !lines.at(row).starts_with("total "); ++row) {
    EXPECT_GT(number_in(lines[row].substr(column)), 0) << lines[row];
    of_blocks += number_in(lines[row].substr(column));
  }
  EXPECT_EQ(number_in(lines[row].substr(column)), of_blocks);
  const std::vector<std::string> parts = absl::StrSplit(done.output, "A step queues ");
  EXPECT_GT(number_in(parts.at(1)), of_blocks) << "A step also has the optimizer's.";
}

TEST_F(WatchingTest, TheProfilerCountsAsPyTorchDoes) {
  const Finished done = Execute("train", {"--config=configs/decoder_small.textproto", "--output_dir", root / "run",
                                          "--flops_profiler", "--max_steps=1", "data.url=" + data.data().string(),
                                          "data.image_embeddings_url=" + data.embeddings().string(),
                                          absl::StrCat("decoder.unet.image_embed_dim=", ShardSet::kEmbedDim)});
  ASSERT_THAT(done, Ends(0, "\ntotal "));
  const std::vector<std::string> words =
      absl::StrSplit(done.output.substr(done.output.find("\ntotal ")), ' ', absl::SkipEmpty());
  // What FlopCounterMode finds in a step of dalle2-pytorch, as tools/benchmark prints it.
  EXPECT_NEAR(std::stod(words[2]), 158.4, 0.02 * 158.4);
}

TEST_F(WatchingTest, NoTrackerCanStopTraining) {
  Put(root / "run/tensorboard", "a file");
  Put(root / "run/report.html/file", "a folder");
  EXPECT_THAT(
      Train("run", {"tracker.wandb.python=no-such-python"}),
      AllOf(Ends(0, "W&B is not following"), Ends(0, "TensorBoard gets no more"), Ends(0, "report is not up to date")));
  EXPECT_THAT(Train("run", {"tracker.wandb.python=false", "train.steps=14"}), Ends(0, "W&B is not following"));
  EXPECT_EQ(Metric(root / "run").size(), 14);
  std::set<std::string> ids;
  const RunEvents events(root / "run");
  for (const nlohmann::json& event : events.all()) ids.insert(TextOf(event, "run_id"));
  EXPECT_EQ(ids.size(), 2) << "one, and the blank of other events";
}

}  // namespace
}  // namespace dalle2
