// `convert export`, and `convert import` of files as people save them. ci/round_trip loads exports in Python itself.

#include "absl/strings/str_replace.h"
#include "dalle2/compat/torch_writer.h"
#include "dalle2/compat/weights_file.h"
#include "dalle2/io/formats/safetensors.h"
#include "dalle2/testing/files.h"
#include "dalle2/testing/recording.h"
#include "dalle2/testing/status.h"
#include "dalle2/tests/runs.h"

namespace dalle2 {
namespace {

using ::testing::AllOf;
using ::testing::HasSubstr;
using ::testing::Not;

// The entries whose names begin with `prefix`, with `replacement` in its place.
TensorMap Renamed(const TensorMap& tensors, std::string_view prefix, std::string_view replacement = "") {
  TensorMap some;
  for (const auto& [name, tensor] : tensors) {
    if (name.starts_with(prefix)) some[absl::StrCat(replacement, name.substr(prefix.size()))] = tensor;
  }
  return some;
}

class ExportTest : public RunTest {
 protected:
  using RunTest::RunTest;

  Finished Export(const std::string& run, const Path& out, const Arguments& more = {}) const {
    return Execute("convert", Arguments{"export", "--checkpoint", root / run, "--out", root / out} + more);
  }

  Finished Import(const Path& from, const std::string& run, const Arguments& more = {}) const {
    return Execute("convert", Arguments{"import", "--from", from, "--out", root / run} + more);
  }

  // DALLE2-pytorch saved these files, and built their models from these configs.
  const Path python = "dalle2/tests/testdata/python";
};

TEST_F(ExportTest, TheConfigHasWhatPythonBuiltTheModelFrom) {
  for (const auto& [name, section] : {std::pair{"cascade", "decoder"}, {"prior", "prior"}}) {
    const Path config = python / absl::StrCat(name, ".json");
    ASSERT_THAT(Import(python / absl::StrCat(name, ".pth"), name, {"--config", config}), Ends(0, ""));
    ASSERT_THAT(Export(name, "model.safetensors"), Ends(0, "model.json, for dalle2-pytorch==1.15.6."));
    const Json exported = Json::parse(Contents(root / "model.json"));
    EXPECT_EQ(exported["requires"], "dalle2-pytorch==1.15.6");
    const Json ours = exported[section].flatten();
    const Json theirs = Json::parse(Contents(config))[section].flatten();
    for (const auto& [key, value] : theirs.items()) {
      if (key == "/unets/1/image_embed_dim" || key == "/image_size") continue;  // Python does not read them.
      // Python repeats a single value for each level or stage. The first stage has no noise for its small image.
      const std::string item = key + (key == "/use_noise_for_lowres_cond" ? "/1" : "/0");
      EXPECT_EQ(ours.value(key, ours.value(item, Json())), value) << key;
    }
  }
}

TEST_F(ExportTest, AnOldModelGoesToTheNewestVersionThatComputesIt) {
  // Linear attention changed in 1.2.0, and the prior's attention in 1.4.3.
  for (const auto& [name, version] : {std::pair{"cascade-1.1.0", "1.1.0"}, {"prior-1.1.0", "1.4.2"}}) {
    const Path saved = absl::StrCat("dalle2/tests/testdata/versions/", name, ".pth");
    ASSERT_THAT(Import(saved, name), Ends(0, ""));
    ASSERT_THAT(Export(name, "old.safetensors", {"--no_ema"}), Ends(0, absl::StrCat("for dalle2-pytorch==", version)));
    const TensorMap exported = ReadWeightsFile(root / "old.safetensors").value();
    const TensorMap original = Renamed(ReadWeightsFile(saved).value(), "model.");
    EXPECT_EQ(exported.size(), original.size());
    for (const auto& [key, tensor] : original) {
      const bool is_unused = key.starts_with("unets.1.null_");
      EXPECT_TRUE(Close(exported.at(key), tensor * (is_unused ? 0 : 1), 1e-6)) << key;
    }
  }
  EXPECT_THAT(Execute("convert", {"config", "--config", root / "old.json"}), Ends(0, "position_bias_scale: 128"));
}

TEST_F(ExportTest, AUsersOwnConfigIsNeverOverwritten) {
  ASSERT_THAT(Train("run", {"--max_steps=1"}), Ends(0, ""));
  Put(root / "model.json", R"({"mine": 1})");
  EXPECT_THAT(Export("run", "model.safetensors"), Ends(0, "model.json holds something else and is left as it is"));
  EXPECT_EQ(Contents(root / "model.json"), R"({"mine": 1})");
  const std::string edited = absl::StrReplaceAll(Contents(root / "model.python.json"), {{"\"l2\"", "\"l1\""}});
  Put(root / "model.python.json", edited);
  const std::string weights = Contents(root / "model.safetensors");
  EXPECT_THAT(Export("run", "model.safetensors", {"--no_ema"}), Ends(2, "Move one of them"));
  EXPECT_EQ(Contents(root / "model.python.json"), edited);
  EXPECT_TRUE(Contents(root / "model.safetensors") == weights);
}

TEST_F(ExportTest, AModelThatPythonCannotComputeNeedsForce) {
  ASSERT_THAT(Train("run", {"--max_steps=1", "decoder.unet.init_dim=4", "decoder.unet.self_attn_scale=0.3"}),
              Ends(0, ""));
  EXPECT_THAT(Export("run", "out/model.safetensors"),
              AllOf(Ends(2, "init_dim"), Ends(2, "self_attn_scale"), Ends(2, "Add --force")));
  EXPECT_FALSE(Exists(root / "out"));
  EXPECT_THAT(Export("run", "out/model.safetensors", {"--force"}),
              AllOf(Ends(0, "init_dim"), Ends(0, "will not work in dalle2-pytorch")));
  ASSERT_THAT(Import(root / "out/model.safetensors", "again"), Ends(0, ""));
  EXPECT_THAT(Contents(root / "again/resolved_config.textproto"), HasSubstr("self_attn_scale: 0.3"));
}

TEST_F(ExportTest, AWrappedStateDictImportsAsTheTrainersFileDoes) {
  const Arguments config = {"--config", python / "decoder.json"};
  ASSERT_THAT(Import(python / "trainer.pth", "plain", config), Ends(0, ""));
  const TensorMap saved = ReadWeightsFile(python / "trainer.pth").value();
  TensorMap trainer = Renamed(saved, "model.unets.0.", "_orig_mod.decoder.unets.0.module.");
  trainer.merge(Renamed(saved, "model.noise_schedulers.", "_orig_mod.decoder.noise_schedulers."));
  trainer.merge(Renamed(saved, "ema.", "_orig_mod.ema_unets."));
  ASSERT_OK(WriteTorchFile(root / "wrapped.ckpt", {{"epoch", 2}}, "state_dict", trainer));
  ASSERT_THAT(Import(root / "wrapped.ckpt", "wrapped", config), Ends(0, "not read: epoch."));
  const Json others = {{"ema", {{"decay", 0.9}}}, {"optimizer", {{"state", 1}}}};
  ASSERT_OK(WriteTorchFile(root / "loop.pt", others, "model", Renamed(saved, "model.")));
  EXPECT_THAT(Import(root / "loop.pt", "loop", config), Ends(0, "not read: ema, optimizer."));
  for (const char* kind : {"weights/", "ema/"})
    EXPECT_TRUE(SameBits(Renamed(SavedState(root / "wrapped"), kind), Renamed(SavedState(root / "plain"), kind)));
}

TEST_F(ExportTest, DeepSpeedsModelStatesOfADalleImport) {
  const Path dalle = "dalle2/tests/testdata/dalle/dalle.pt";
  const Arguments tokenizer = {"encoder.tokenizer=dalle2/text/testdata/words.json"};
  ASSERT_THAT(Import(dalle, "plain", tokenizer), Ends(0, ""));
  ASSERT_THAT(Export("plain", "dalle.safetensors"), Ends(0, "dalle.json"));
  // train_dalle.py gives DeepSpeed its hparams to save beside the module.
  Json entries = Json::parse(Contents(root / "dalle.json"));
  entries["version"] = "1.6.6";
  const TensorMap weights = Renamed(ReadWeightsFile(dalle).value(), "weights.");
  ASSERT_OK(WriteTorchFile(root / "states.pt", Json::object(), "module", weights));
  EXPECT_THAT(Import(root / "states.pt", "bare"), Ends(2, "a DALL-E's weights without its hparams"));
  ASSERT_OK(WriteTorchFile(root / "states.pt", entries, "module", weights));
  for (const std::string file : {"states.pt", "dalle.safetensors"}) {
    ASSERT_THAT(Import(root / file, file + ".run", tokenizer), Ends(0, ""));
    for (const char* stage : {"dalle", "vae"}) {
      EXPECT_TRUE(SameBits(Renamed(SavedState(root / (file + ".run") / stage), "weights/"),
                           Renamed(SavedState(root / "plain" / stage), "weights/")));
    }
  }
}

class ExportOfEachFamilyTest : public ExportTest, public testing::WithParamInterface<std::string> {
 protected:
  ExportOfEachFamilyTest() : ExportTest(GetParam()) {}

  at::Tensor Sample(const std::string& run) const {
    const std::string input = GetParam() == "decoder"
                                  ? "--image_embeds=" + SaveNpy(root / "e.npy", Pattern("e", {2, 216}))
                                  : "--prompt=a red circle";
    EXPECT_THAT(Execute("sample", {"--checkpoint", root / run, input, "--out", root / (run + ".npy")}), Ends(0, ""));
    return LoadNpy(root / (run + ".npy"));
  }
};

TEST_P(ExportOfEachFamilyTest, ImportsWithNoConfigAndSamplesTheSame) {
  ASSERT_THAT(Train("run", {"--max_steps=4"}), Ends(0, ""));
  ASSERT_THAT(Export("run", "model.safetensors"), Ends(0, "Wrote"));
  EXPECT_THAT(OpenSafetensors(root / "model.safetensors")->metadata.at("recipe"), Not(HasSubstr(data.data().string())));
  ASSERT_THAT(Import(root / "model.safetensors", "again"), Ends(0, "Imported"));
  EXPECT_TRUE(SameBits(Renamed(SavedState(root / "again"), "weights/"), Renamed(SavedState(root / "run"), "ema/")));
  EXPECT_TRUE(at::equal(Sample("again"), Sample("run")));
  // We read Python's config too.
  EXPECT_THAT(Import(root / "model.safetensors", "by_json", {"--config", root / "model.json"}), Ends(0, "Imported"));
}

INSTANTIATE_TEST_SUITE_P(, ExportOfEachFamilyTest, testing::Values("decoder", "prior", "imagen"));

class PriorExportTest : public ExportTest {
 protected:
  PriorExportTest() : ExportTest("prior") {}
};

TEST_F(PriorExportTest, AnOldPriorThatHasLearnedToBeGuidedFitsNoVersion) {
  ASSERT_THAT(Train("run", {"--max_steps=1", "prior.net.self_cond=false", "prior.net.cosine_sim=false",
                            "prior.net.position_bias_scale=128"}),
              Ends(0, ""));
  EXPECT_THAT(Export("run", "model.safetensors"), Ends(2, "No version has all of this model's options"));
}

class ImagenExportTest : public ExportTest {
 protected:
  ImagenExportTest() : ExportTest("imagen") {}
};

TEST_F(ImagenExportTest, StagesThatPythonCannotJoinAreRefused) {
  ASSERT_THAT(Train("base", {"--max_steps=1"}), Ends(0, ""));
  ASSERT_THAT(Train("large", {"--max_steps=1", "data.image_size=16", "imagen.upsampler.from_size=8",
                              "imagen.elucidated={}", "imagen.unet.dim_mults=2,2"}),
              Ends(0, ""));
  EXPECT_THAT(Export("base," + (root / "large").string(), "model.safetensors"),
              AllOf(Ends(2, R"(one type for all stages, and these have ["original","elucidated"])"),
                    Ends(2, "U-Net 2 has an imagen.unet.init_dim or dim_mults")));
}

TEST_F(ImagenExportTest, OutMayNotBeAnInput) {
  std::filesystem::copy(TinyT5(), root / "t5");
  ASSERT_THAT(Train("run", {"--max_steps=1", "encoder.t5=" + (root / "t5").string()}), Ends(0, ""));
  const Path shard = "t5/model-00002-of-00002.safetensors";
  const std::string before = Contents(root / shard);
  EXPECT_THAT(Export("run", shard, {"--force"}), Ends(2, "which this model needs"));
  EXPECT_TRUE(Contents(root / shard) == before);
  EXPECT_THAT(Export("run", "run/checkpoints/step_1/a.safetensors"), Ends(2, "inside a checkpoint"));
}

// ci/diffusers loads such pipelines in diffusers itself.
class PipelineTest : public ExportTest {
 protected:
  PipelineTest() : ExportTest("dit") {}

  at::Tensor Sample(const std::string& run, const Arguments& more) const {
    const Arguments flags = {"--checkpoint", root / run,       "--out",     root / "out.npy",
                             "--steps=3",    "--cond_scale=2", "--size=6x4"};
    EXPECT_THAT(Execute("sample", flags + more), Ends(0, ""));
    return LoadNpy(root / "out.npy");
  }
};

TEST_F(PipelineTest, AnExportImportsAsTheSameModel) {
  ASSERT_THAT(Train("run", {"train.steps=3", "encoder.t5_lowercase=true", "optimizer.lr=0.1"}), Ends(0, ""));
  EXPECT_THAT(Export("run", "model.safetensors"), Ends(2, "Add --format=diffusers"));
  ASSERT_THAT(Export("run", "pipeline/", {"--format=diffusers"}), Ends(0, "num_inference_steps=3, guidance_scale=2"));
  EXPECT_THAT(Export("run", "pipeline", {"--format=diffusers"}), Ends(2, "already exists"));
  EXPECT_TRUE(SameBits(ReadWeightsFile(root / "pipeline/transformer/diffusion_pytorch_model.safetensors").value(),
                       Renamed(SavedState(root / "run"), "ema/")));

  // This is how `transformers` 5 saves the tokenizer.
  ASSERT_OK(RemoveTree(root / "pipeline/tokenizer/spiece.model"));
  Put(root / "pipeline/tokenizer/tokenizer.json", Contents("dalle2/tests/testdata/t5_tokenizer.json"));
  // And this is its name for the variant "fp16".
  std::filesystem::rename(root / "pipeline/text_encoder/model.safetensors",
                          root / "pipeline/text_encoder/model.fp16.safetensors");
  ASSERT_THAT(Import(root / "pipeline", "back"), Ends(0, "Imported step 0"));
  const at::Tensor image = Sample("run", {"--prompt=a small red circle"});
  EXPECT_EQ(image.sizes(), at::IntArrayRef({1, 3, 4, 6}));
  // Guidance steers away from the empty caption.
  EXPECT_TRUE(Close(Sample("back", {"--prompt=A small RED circle", "--negative_prompt= "}), image, 1e-5));
  EXPECT_FALSE(Close(Sample("back", {"--prompt=a small red circle", "--negative_prompt=blue"}), image, 1e-5));

  const Path config = root / "pipeline/transformer/config.json";
  Put(config, absl::StrReplaceAll(Contents(config), {{"gelu-approximate", "geglu"}}));
  EXPECT_THAT(Import(root / "pipeline", "other"), Ends(2, "transformer/config.json: its activation_fn is \"geglu\""));
}

}  // namespace
}  // namespace dalle2
