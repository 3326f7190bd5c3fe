// Imagen, through the commands.

#include "dalle2/compat/weights_file.h"
#include "dalle2/config/fields.h"
#include "dalle2/data/batch.h"
#include "dalle2/families/make_task.h"
#include "dalle2/testing/files.h"
#include "dalle2/testing/recording.h"
#include "dalle2/testing/status.h"
#include "dalle2/tests/runs.h"
#include "dalle2/tracking/pictures.h"

namespace dalle2 {
namespace {

class ImagenRunTest : public RunTest {
 protected:
  ImagenRunTest() : RunTest("imagen") {}

  Finished Sample(const std::string& list, const Arguments& more) const {
    return Execute("sample", Arguments{"--checkpoint", list, "--out", root / "out.npy"} + more);
  }

  // What the U-Net is given in each of the first four steps.
  std::vector<TensorMap> NetworkInputs(const Arguments& overrides) const {
    Config config;
    CHECK(ParseText(Contents(root / "tiny.textproto"), "", config).ok() && ApplyOverrides(overrides, config).ok());
    const Task task = MakeTask(config, at::kCPU).value();
    const TrainingData training_data = task.open_data(task.config.data(), "", *GroupOfOne()).value();
    const auto source = training_data.data->Open({.global_batch = 6}).value();
    // Self-conditioning would add the network's own output to the inputs.
    const InferFn zeros = [](const TensorMap& in) { return TensorMap{{"output", at::zeros_like(in.at("noisy"))}}; };
    std::vector<TensorMap> inputs;
    for (int step = 1; step <= 4; ++step) {
      const TensorMap batch = training_data.encode(ToModelInput(source->Next()->tensors, at::kCPU), {});
      inputs.push_back(task.objective->Prepare(batch, Rng(step).ForSamples(0, 6), step, zeros).inputs);
    }
    return inputs;
  }
};

TEST_F(ImagenRunTest, StagesFromTheirOwnJobsDrawTogether) {
  for (int i = 0; i < 12; ++i) {
    ASSERT_OK(
        WritePicture(root / "folder/imgs" / absl::StrCat(i, ".png"), Pattern(absl::StrCat(i), {3, 10 + i, 16}).abs()));
    Put(root / "folder/tags" / absl::StrCat(i, ".txt"), absl::StrCat("red, circle, ", i));
  }
  const Arguments tags = {"data.url=" + (root / "folder").string(), "data.index_dir=" + root.string(),
                          "data.random_crop=", "data.fit=pad", "data.captions.shuffle_tags=true"};
  ASSERT_THAT(Train("base", tags + Arguments{"train.steps=3"}), Ends(0, "T5 encodes the captions"));
  ASSERT_THAT(Train("large", AsFamily("elucidated") + Arguments{"train.steps=3"}), Ends(0, "step_3.png"));
  const std::string both = absl::StrCat((root / "large").string(), ",", (root / "base").string());
  const auto drawn = [&](const std::string& list, const Arguments& more) {
    EXPECT_THAT(Sample(list, more), Ends(0, "Wrote"));
    return LoadNpy(root / "out.npy");
  };
  const at::Tensor large = drawn(both, {"--prompt=a red circle", "--steps=2,3"});
  EXPECT_EQ(large.sizes(), at::IntArrayRef({1, 3, 16, 16}));
  const std::string small = SaveNpy(root / "small.npy", drawn(root / "base", {"--prompt=a red circle", "--steps=2"}));
  EXPECT_TRUE(at::equal(drawn(root / "large", {"--prompt=a red circle", "--upsample", small}), large));
  EXPECT_FALSE(at::equal(drawn(both, {"--prompt=a blue square", "--steps=2,3"}), large));

  EXPECT_THAT(Sample(both, {"--prompt=a", "encoder.t5=" + TinyT5("other").string()}), Ends(2, "another, the T5"));
  EXPECT_THAT(Sample(root / "base", {"--prompt=a", "imagen.elucidated.rho=3"}), Ends(2, "was not trained as"));
  EXPECT_THAT(Sample(root / "large", {"--prompt=a"}), Ends(2, "is an upsampler"));
  EXPECT_THAT(Train("refused", {"imagen.unet.text_embed_dim=12"}), Ends(2, "Set imagen.unet.text_embed_dim=8"));
  EXPECT_THAT(Train("refused", {"encoder.t5="}), Ends(2, "encoder.t5"));
}

TEST_F(ImagenRunTest, StoredEncodingsGiveTheSameInputsToSixteenBits) {
  ASSERT_THAT(Execute("embed", {"--config", root / "tiny.textproto", "--out", root / "t5", "--nproc=2"}),
              Ends(0, "Wrote"));
  const Arguments stored = {"train.steps=4", "data.text_embeddings_url=" + (root / "t5").string()};
  const std::vector<TensorMap> live_inputs = NetworkInputs({});
  const std::vector<TensorMap> stored_inputs = NetworkInputs(stored + Arguments{"encoder.t5="});
  for (size_t step = 0; step < live_inputs.size(); ++step) {
    ASSERT_TRUE(live_inputs[step].contains("text_encodings"));
    for (const auto& [name, tensor] : live_inputs[step]) {
      const at::Tensor actual = stored_inputs[step].at(name).to(at::kFloat);
      EXPECT_TRUE(Close(actual, tensor.to(at::kFloat), name == "text_encodings" ? 1e-3 : 0))
          << name << ", step " << step;
    }
  }
  ASSERT_THAT(Train("stored", stored + Arguments{"encoder.t5="}), Ends(0, ""));
  EXPECT_THAT(Sample(root / "stored", {"--prompt=a red circle"}), Ends(0, "")) << "the files say which T5 made them";
  EXPECT_THAT(Train("refused", stored + Arguments{"encoder.t5=" + TinyT5("other").string()}),
              Ends(2, "another, the T5"));
}

TEST_F(ImagenRunTest, WeightsComeFromPythonAndGoBack) {
  const Path files = "dalle2/tests/testdata/dalle";
  const std::string text =
      R"(imagen { unet { dim: 4 dim_mults: 1 attn_heads: 2 attn_dim_head: 4 max_text_len: 3 text_embed_dim: 4 use_linear_cross_attn: true
      attn_pool_text: false init_cross_embed_kernel_sizes: [1, 3] } } data { image_size: 4 } train { steps: 1 global_batch_size: 1 })";
  Put(root / "python.textproto", text);
  ASSERT_THAT(Execute("convert", {"import", "--from", files / "imagen.pt", "--config", root / "python.textproto",
                                  "--out", root / "run"}),
              Ends(0, "Imported"));
  Config config;
  ASSERT_OK(ParseText(text, "", config));
  ASSERT_OK_AND_ASSIGN(const Task task, MakeTask(config, at::kCPU));
  const TensorMap state = SavedState(root / "run");
  for (const auto& [name, parameter] : task.network.Parameters()) parameter->value = state.at("ema/" + name);
  const TensorMap inputs = {{"noisy", Pattern("noisy", {1, 3, 4, 4})},
                            {"time", at::ones({1})},
                            {"text_encodings", Pattern("text_encodings", {1, 2, 4})},
                            {"keep_text", at::ones({1}, at::kBool)}};
  EXPECT_TRUE(Close(task.network.Run(inputs, Rng(0)).at("output"),
                    ReadWeightsFile(files / "expected.safetensors")->at("imagen"), 1e-4));

  ASSERT_THAT(Execute("convert", {"export", "--checkpoint", root / "run", "--out", root / "back.safetensors"}),
              Ends(0, ""));
  const TensorMap back = ReadWeightsFile(root / "back.safetensors").value();
  const TensorMap original = ReadWeightsFile(files / "imagen.pt").value();
  EXPECT_EQ(back.size(),
            std::ranges::count_if(original, [](const auto& entry) { return entry.first.starts_with("model."); }));
  for (const auto& [name, tensor] : back) {
    const at::Tensor& theirs = original.at("model." + name);
    // Python's linear cross-attention has these and never reads them, so they are not kept.
    const bool unused =
        name.starts_with("unets.0.downs.0.1.cross_attn.") || name.starts_with("unets.0.ups.0.0.cross_attn.");
    EXPECT_TRUE(at::equal(tensor, unused && name.ends_with("_scale") ? at::zeros_like(theirs) : theirs)) << name;
  }
}

TEST_F(ImagenRunTest, AnUpsamplerAfterANullUnetComesWithItsEmaAndAdam) {
  const Path files = "dalle2/tests/testdata/dalle";
  Put(root / "python.textproto",
      R"(imagen { unet { dim: 4 dim_mults: 1 attn_heads: 2 attn_dim_head: 4 max_text_len: 3 text_embed_dim: 4
      attn_pool_text: false init_cross_embed_kernel_sizes: [1, 3] } } data { image_size: 4 } train { steps: 9 global_batch_size: 1 })");
  const Arguments import = {"import", "--from",    files / "upsampler.pt", "--config", root / "python.textproto",
                            "--out",  root / "run"};
  EXPECT_THAT(Execute("convert", import), Ends(2, "NullUnet"));
  ASSERT_THAT(Execute("convert", import + Arguments{"imagen.upsampler.from_size=2"}), Ends(0, "Imported step 3"));
  const TensorMap state = SavedState(root / "run");
  const TensorMap expected = ReadWeightsFile(files / "upsampler.safetensors").value();
  ASSERT_EQ(expected.size(), 12);
  for (const auto& [name, tensor] : expected) EXPECT_TRUE(at::equal(state.at(name), tensor)) << name;
}

}  // namespace
}  // namespace dalle2
