// Weights in and out. testdata/python is what DALLE2-pytorch saved and drew, through tools/peer/record_checkpoint.py.

#include "absl/strings/str_replace.h"
#include "dalle2/compat/torch_file.h"
#include "dalle2/compat/weights_file.h"
#include "dalle2/config/config.pb.h"
#include "dalle2/testing/files.h"
#include "dalle2/testing/recording.h"
#include "dalle2/testing/status.h"
#include "dalle2/tests/runs.h"

namespace dalle2 {
namespace {

using ::testing::ElementsAre;
using ::testing::Key;
using namespace std::string_view_literals;  // NOLINT(google-build-using-namespace)

class ConvertTest : public RunTest {
 protected:
  static Finished Convert(const Arguments& arguments) { return Execute("convert", arguments); }

  Finished Import(const Arguments& more = {}) const {
    return Convert(Arguments{"import", "--from", python / "trainer.pth", "--config", python / "decoder.json", "--out",
                             root / "run"} +
                   more);
  }

  Finished ImportOther(const std::string& name) const {
    return Import({"--from", python / (name + ".pth"), "--config", python / (name + ".json")});
  }

  // Returns how many there are.
  static size_t ExpectMoments(const Path& run, const TensorMap& sums, int updates) {
    const TensorMap state = SavedState(run);
    EXPECT_EQ(state.at("trainer/updates").item<float>(), updates);
    size_t moments = 0;
    for (const auto& [name, tensor] : state) {
      if (!name.starts_with("adam_")) continue;
      EXPECT_TRUE(Close(tensor.abs().sum(), sums.at(name), 1e-5)) << name;
      ++moments;
    }
    return moments;
  }

  const Path python = "dalle2/tests/testdata/python";
};

TEST_F(ConvertTest, AnImportDrawsPythonsPicturesAndGoesOnTraining) {
  ASSERT_THAT(Import(), Ends(0, "Imported step 5"));
  Config unused;
  const TensorMap expected = LoadRecording(python / "expected.safetensors", unused).tensors;
  const Arguments sample = {CommandPath("sample"),
                            "--checkpoint",
                            root / "run",
                            "--out",
                            root / "out.npy",
                            "--image_embeds",
                            SaveNpy(root / "e.npy", Pattern("image_embed", {2, 12})),
                            "--init_noise",
                            SaveNpy(root / "n.npy", Pattern("start", {2, 3, 4, 4}) * 2)};
  for (const auto& [flag, name] : {std::pair{"--no_ema=false", "ema_sample"}, {"--no_ema", "live_sample"}}) {
    ASSERT_THAT(RunForked(sample + Arguments{flag}), Ends(0, ""));
    EXPECT_TRUE(Close(LoadNpy(root / "out.npy"), expected.at(name), 1e-4)) << name;
  }
  ASSERT_FALSE(Close(expected.at("ema_sample"), expected.at("live_sample"), 1e-3));

  EXPECT_EQ(ExpectMoments(root / "run", expected, 5) + 2, expected.size());

  EXPECT_THAT(Import(), Ends(2, "already holds a run"));
  ASSERT_THAT(Train("run", {"--config", python / "decoder.json", "data.url=builtin:shapes", "--nproc=2",
                            "--max_steps=7", "log.every_steps=1"}),
              Ends(0, "Resuming"));
  EXPECT_THAT(Metric(root / "run"), ElementsAre(Key(6), Key(7)));
}

TEST_F(ConvertTest, AnImportedPriorPredictsPythonsEmbeddings) {
  ASSERT_THAT(ImportOther("prior"), Ends(0, "Imported step 5"));
  Config unused;
  const TensorMap expected = LoadRecording(python / "prior.safetensors", unused).tensors;
  const Arguments sample = {"--checkpoint",
                            root / "run",
                            "--out",
                            root / "out.npy",
                            "--best_of=1",
                            "--prior_cond_scale=2",
                            "prior.sampler.ddim_eta=0",
                            "--text_embeds",
                            SaveNpy(root / "e.npy", Pattern("text_embed", {2, 12})),
                            "--init_noise",
                            SaveNpy(root / "n.npy", Pattern("start", {2, 1, 12}) * 2)};
  for (const auto& [flag, name] : {std::pair{"--no_ema=false", "ema_sample"}, {"--no_ema", "live_sample"}}) {
    ASSERT_THAT(Execute("sample", sample + Arguments{flag}), Ends(0, ""));
    EXPECT_TRUE(Close(LoadNpy(root / "out.npy"), expected.at(name), 1e-4)) << name;
  }
  EXPECT_EQ(ExpectMoments(root / "run", expected, 5) + 2, expected.size());

  for (const std::string kind : {"img_emb", "text_emb"})
    SaveNpy(root / kind / (kind + "_0.npy"), Pattern(kind, {20, 12}));
  EXPECT_THAT(Execute("train", {"--config", std::filesystem::absolute(python / "prior.json"), "--output_dir=run"},
                      {{"BUILD_WORKING_DIRECTORY", root}}),
              testing::AllOf(Ends(0, "Resuming"), Ends(0, "step 10/10")));
}

TEST_F(ConvertTest, AnImportedCascadeTrainsTheStagesOfItsMask) {
  ASSERT_THAT(ImportOther("cascade"), Ends(0, "Imported step 2 into " + (root / "run/unet2").string()));
  Config unused;
  const TensorMap expected = LoadRecording(python / "cascade.safetensors", unused).tensors;
  EXPECT_EQ(ExpectMoments(root / "run/unet2", expected, 2), expected.size());
  ASSERT_THAT(Train("run", {"--config", python / "cascade.json", "data.url=builtin:shapes", "--max_steps=3"}),
              Ends(0, "Resuming"));
  EXPECT_THAT(Metric(root / "run/unet2"), ElementsAre(Key(3)));
  EXPECT_THAT(ListFolder(root / "run/unet1/checkpoints").value(), ElementsAre("step_1"));
}

TEST_F(ConvertTest, AnExportIsPythonsStateDictAgain) {
  for (const std::string name : {"trainer", "cascade", "prior"}) {
    ASSERT_OK(RemoveTree(root / "run"));
    ASSERT_THAT(name == "trainer" ? Import() : ImportOther(name), Ends(0, ""));
    ASSERT_THAT(Convert({"export", "--checkpoint", root / "run", "--out", root / "out.safetensors", "--no_ema"}),
                Ends(0, "live"));
    ASSERT_OK_AND_ASSIGN(const TensorMap exported, ReadWeightsFile(root / "out.safetensors"));
    ASSERT_OK_AND_ASSIGN(const TorchFile original, TorchFile::Open(python / (name + ".pth")));
    size_t count = 0;
    for (const auto& [key, value] : original.root()["model"].entries) {
      const std::string& text = key->text;
      if (text.starts_with("clip.")) continue;
      ++count;
      const bool unused = text.starts_with("unets.1.null_") || text.ends_with(".null_text_embed") ||
                          absl::StrContains(text, ".norm_cond.");
      EXPECT_TRUE(Close(exported.at(text), original.Tensor(*value).value() * (unused ? 0 : 1), 1e-6)) << text;
    }
    EXPECT_EQ(exported.size(), count);
  }
}

TEST_F(ConvertTest, AFileThatDoesNotFitIsRefused) {
  EXPECT_THAT(Import({"decoder.unet.image_embed_dim=13"}), Ends(2, "and the config makes it [8, 13]"));
  EXPECT_THAT(Import({"decoder.unet.add_image_embeds_to_time=false"}),
              Ends(2, "it has unets.0.to_image_hiddens.0.weight"));
  EXPECT_THAT(Import({"decoder.unet.sparse_attn=true"}), Ends(2, "it has no unets.0.downs.0.3.fn"));
  EXPECT_THAT(Import({"decoder.diffusion.beta_schedule=jsd"}), Ends(2, "noise schedule"));
  EXPECT_THAT(Import({"--from", python / "old_version.pth"}), Ends(2, "read as DALLE2-pytorch 1.4.0"));
  const std::string bytes = Contents(python / "trainer.pth");
  for (const std::string& spoiled :
       {bytes.substr(0, bytes.size() / 2), absl::StrReplaceAll(bytes, {{"exp_avg_sq", "exp_avg_sp"}})}) {
    Put(root / "spoiled.pth", spoiled);
    EXPECT_THAT(Import({"--from", root / "spoiled.pth"}), Ends(2, "not a whole zip archive"));
  }
  EXPECT_FALSE(Exists(root / "run"));
}

TEST_F(ConvertTest, AnotherRecipeIsNotOverwritten) {
  const std::string recipe = "stage { name: 'mine' }";
  Put(root / "run/recipe.textproto", recipe);
  EXPECT_THAT(ImportOther("cascade"), Ends(2, "another recipe, with the stage mine"));
  EXPECT_EQ(Contents(root / "run/recipe.textproto"), recipe);
}

TEST_F(ConvertTest, ThePrintedConfigIsTheSameRun) {
  const Finished printed = Convert({"config", "--config", python / "decoder.json", "data.url=builtin:shapes"});
  ASSERT_THAT(printed, Ends(0, "batch_size_per_rank: 2"));
  Put(root / "printed.textproto", printed.output);
  ASSERT_THAT(Train("run", {"--config", python / "decoder.json", "data.url=builtin:shapes", "--max_steps=1"}),
              Ends(0, ""));
  EXPECT_THAT(Train("run", {"--config", root / "printed.textproto", "--max_steps=2"}), Ends(0, "Resuming"));
}

TEST_F(ConvertTest, FineTuningStartsFromAnotherRunsAveragedWeights) {
  ASSERT_THAT(Train("base", {"--max_steps=6"}), Ends(0, ""));
  const Arguments options = {"train.init_from=" + (root / "base").string(), "optimizer.lr=0", "--max_steps=1",
                             "--nproc=2"};
  ASSERT_THAT(Train("tuned", options), Ends(0, "Starting from the EMA weights"));
  const TensorMap tuned = SavedState(root / "tuned");
  for (const auto& [name, tensor] : SavedState(root / "base")) {
    if (name.starts_with("ema/"))
      EXPECT_TRUE(at::equal(tuned.at("weights/" + name.substr(4)), tensor) && at::equal(tuned.at(name), tensor))
          << name;
  }
  EXPECT_EQ(tuned.at("trainer/updates").item<float>(), 1);
  EXPECT_THAT(Train("older", options + Arguments{"decoder.unet.stable_norms=true"}),
              Ends(2, "decoder.unet.stable_norms: false, now true"));
  EXPECT_THAT(Train("wider", options + Arguments{"decoder.unet.dim=12"}), Ends(2, "train.init_from: "));
}

TEST(PickleTest, ACallIsOnlyWrittenDown) {
  const Path marker = NewFolder() / "ran";
  const std::string command = "touch " + marker.string();
  const std::string bytes = absl::StrCat("\x80\x02", "cos\nsystem\nX",
                                         std::string{static_cast<char>(command.size()), 0, 0, 0}, command, "\x85R.");
  ASSERT_OK_AND_ASSIGN(const Pickle pickle, Pickle::Parse(bytes));
  EXPECT_EQ(pickle.root().text, "os.system");
  EXPECT_EQ(pickle.root().Item(0).text, command);
  EXPECT_FALSE(Exists(marker));
}

TEST(PickleTest, ReadsProtocolFourAndSurvivesDamage) {
  // pickle.dumps({"a": [-2, 70000, -2**40, 1.5, None], 7: "a"}, protocol=4)
  constexpr std::string_view kBytes =
      "\x80\x04\x95\x2d\x00\x00\x00\x00\x00\x00\x00\x7d\x94\x28\x8c\x01\x61\x94\x5d\x94\x28\x4a\xfe\xff\xff\xff"
      "\x4a\x70\x11\x01\x00\x8a\x06\x00\x00\x00\x00\x00\xff\x47\x3f\xf8\x00\x00\x00\x00\x00\x00\x4e\x65\x4b\x07"
      "\x68\x01\x75\x2e"sv;
  ASSERT_OK_AND_ASSIGN(const Pickle pickle, Pickle::Parse(kBytes));
  const Pickled& list = pickle.root()["a"];
  EXPECT_THAT((std::array{list.Item(0).integer, list.Item(1).integer, list.Item(2).integer}),
              ElementsAre(-2, 70000, -(int64_t{1} << 40)));
  EXPECT_EQ(list.Item(3).real, 1.5);
  EXPECT_EQ(pickle.root()[7].text, "a");
  for (size_t i = 0; i < kBytes.size(); ++i) {
    EXPECT_THAT(Pickle::Parse(kBytes.substr(0, i)).status(), IsBadInput("cut short"));
    std::string changed(kBytes);
    for (int byte = 0; byte < 256; ++byte) {
      changed[i] = static_cast<char>(byte);
      const absl::Status status = Pickle::Parse(changed).status();
      ASSERT_TRUE(status.ok() || absl::IsInvalidArgument(status));
    }
  }
}

}  // namespace
}  // namespace dalle2
