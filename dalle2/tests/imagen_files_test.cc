// imagen-pytorch's JSON configs, and the files of its ImagenTrainer. tools/peer/record_imagen_files.py wrote them.

#include "absl/strings/str_replace.h"
#include "dalle2/checkpoint/checkpoint.h"
#include "dalle2/checkpoint/history.h"
#include "dalle2/compat/weights_file.h"
#include "dalle2/config/fields.h"
#include "dalle2/families/make_task.h"
#include "dalle2/model/imagen/imagen.h"
#include "dalle2/recipes/load_config.h"
#include "dalle2/testing/files.h"
#include "dalle2/testing/recording.h"
#include "dalle2/testing/status.h"
#include "dalle2/tests/runs.h"
#include "dalle2/tracking/pictures.h"
#include "dalle2/training/trainer.h"

namespace dalle2 {
namespace {

using ::testing::AllOf;
using ::testing::Contains;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::Not;

Path Recorded(const char* name) { return Path("dalle2/tests/testdata/imagen") / name; }

at::Tensor Expected(const std::string& name) { return ReadWeightsFile(Recorded("expected.safetensors"))->at(name); }

Config ConfigOf(const Path& run) { return CheckpointReader::Open(FindCheckpoint(run).value())->manifest().config(); }

// Trains on the images and the noise that Python's step had, whatever the loader and the seed give.
class RecordedExample : public Objective {
 public:
  explicit RecordedExample(const Config& config) : imagen_(Imagen::Create(config.imagen(), 8).value()) {}

  Example Prepare(const TensorMap& /*batch*/, const Rng& /*rng*/, int64_t /*step*/,
                  const InferFn& infer) const override {
    const std::vector<int64_t> shape = {3, 3, 8, 8};
    const TensorMap batch = {{"image", Pattern("image", shape).abs()},
                             {"text_encodings", Pattern("text_encodings", {3, 2, 8})}};
    const Imagen::RandomInputs random = {.level = Pattern("level", {3}).abs(),
                                         .noise = Pattern("noise", shape) * 2,
                                         .keep_text = at::arange(3) != 1,
                                         .self_condition = false,
                                         .lowres_time = Pattern("lowres_time", {3}).abs(),
                                         .lowres_noise = Pattern("lowres_noise", shape) * 2};
    return imagen_->PrepareWith(batch, random, infer);
  }

  at::Tensor Loss(const TensorMap& outputs, const TensorMap& targets) const override {
    return imagen_->Loss(outputs, targets);
  }

 private:
  std::unique_ptr<Imagen> imagen_;
};

// As the recorder's: a row for each parameter in the order of their names, with 16 elements at even distances.
at::Tensor Rows(const TensorMap& state, const std::string& kind) {
  Tensors rows;
  for (const auto& [name, tensor] : state) {
    if (name.starts_with(kind + "/"))
      rows.push_back(tensor.flatten().index_select(0, (at::arange(16) * tensor.numel()).floor_divide(16)));
  }
  return at::stack(rows);
}

class ImagenFilesTest : public RunTest {
 protected:
  ImagenFilesTest() : RunTest("imagen") {}

  Finished Import(const Path& file, const std::string& run, const Arguments& more = {}) const {
    return Execute("convert", Arguments{"import", "--from", file, "--out", root / run} + more);
  }

  void ExpectPythonsNextStep(const Path& run) const {
    const TensorMap before = SavedState(run);
    Config config = ConfigOf(run);
    ASSERT_OK(ApplyOverrides(
        {"data.url=" + data.data().string(), "encoder.t5=" + TinyT5().string(), "train.steps=4", "train.threads=1"},
        config));
    ASSERT_OK_AND_ASSIGN(Task task, MakeTask(config, at::kCPU));
    task.objective = std::make_shared<RecordedExample>(config);
    ASSERT_OK(dalle2::Train(std::move(task), Job(), {.folder = run}).status());
    for (const char* name : {"lr", "loss"})
      EXPECT_TRUE(Close(at::tensor(Metric(run, name).at(4), at::kFloat)[0], Expected(name), 1e-5)) << name;
    EXPECT_GT(Metric(run, "grad_norm").at(4), config.optimizer().max_grad_norm()) << "the step must be clipped";

    const TensorMap after = SavedState(run);
    for (const char* kind : {"weights", "ema"})
      EXPECT_TRUE(Close(Rows(after, kind) - Rows(before, kind), Expected(kind), 1e-4)) << "the change of " << kind;
    for (const char* kind : {"adam_m", "adam_v"}) {
      // Each parameter at its own scale.
      const at::Tensor scale = Expected(kind).abs().amax(1, /*keepdim=*/true).clamp_min(1e-30);
      EXPECT_TRUE(Close(Rows(after, kind) / scale, Expected(kind) / scale, 1e-4)) << kind;
    }
  }
};

TEST_F(ImagenFilesTest, WithItsJsonAFileTakesPythonsNextStep) {
  ASSERT_THAT(Import(Recorded("trainer.pt"), "run", {"--config", Recorded("trainer.json")}),
              AllOf(Ends(0, "Imported step 3"), Not(Ends(0, "Python's next step"))));
  ExpectPythonsNextStep(root / "run/unet2");
}

TEST_F(ImagenFilesTest, WithItsStoredConfigAFileTakesPythonsNextStep) {
  const Arguments not_stored = {"train.global_batch_size=3", "optimizer.max_grad_norm=0.05", "ema.update_after_step=1",
                                "ema.update_every=3"};
  ASSERT_THAT(Import(Recorded("trainer.pt"), "run", not_stored),
              AllOf(Ends(0, "does not save its data"), Not(Ends(0, "has no effect"))));
  ExpectPythonsNextStep(root / "run/unet2");
}

TEST_F(ImagenFilesTest, AnOptimizerThatIsNotPythonsIsPointedOut) {
  EXPECT_THAT(Import(Recorded("trainer.pt"), "run", {"optimizer.warmup_steps=0", "optimizer.beta2=0.5"}),
              AllOf(Ends(0, "Python's next step has the learning rate"), Ends(0, "has beta2 0.95")));
}

TEST_F(ImagenFilesTest, TheOldestVersionSamplesAndWarmsUpAsItDid) {
  ASSERT_THAT(Import(Recorded("2.0.0.pt"), "run", {"imagen.sampler.cond_scale=3"}),
              AllOf(Ends(0, "Imported step 1"), Not(Ends(0, "Python's next step"))));
  const Config config = ConfigOf(root / "run");
  EXPECT_FLOAT_EQ(config.optimizer().lr(), Expected("oldest_warm_lr").item<float>());
  ASSERT_OK_AND_ASSIGN(const Task task, MakeTask(config, at::kCPU));
  const TensorMap state = SavedState(root / "run");
  for (const auto& [name, parameter] : task.network.Parameters()) parameter->value = state.at("weights/" + name);
  const std::vector<int64_t> shape = {1, 3, 4, 4};
  const at::Tensor drawn =
      Imagen::Create(config.imagen(), 4)
          .value()
          ->GenerateFrom({{"text_encodings", Pattern("text_encodings", {1, 2, 8})}}, Pattern("start", shape) * 2,
                         PatternNoise(shape), InferWith(task.network));
  EXPECT_TRUE(Close(drawn, Expected("oldest_sample"), 1e-4));
}

TEST_F(ImagenFilesTest, AConfigOfTheOtherTypeIsRefused) {
  EXPECT_THAT(Execute("convert", {"import", "--from", Recorded("trainer.pt"), "--config", Recorded("trainer.json"),
                                  "--out", root / "run", "imagen.diffusion=", "imagen.elucidated={}"}),
              Ends(2, "its imagen_type is original"));
}

TEST_F(ImagenFilesTest, VersionOneIsRefusedWithItsReason) {
  EXPECT_THAT(Import(Recorded("1.26.3.pt"), "run"), AllOf(Ends(2, "GroupNorm"), Ends(2, "only_model=True")));
  EXPECT_FALSE(Exists(root / "run"));
}

// It has each key of the file that `imagen config` writes, at a small size.
constexpr std::string_view kCascade = R"({
  "type": "original",
  "imagen": {
    "video": false, "timesteps": [4, 3, 2], "image_sizes": [4, 8, 16], "random_crop_sizes": [null, 4, 8],
    "condition_on_text": true, "cond_drop_prob": 0.1, "text_encoder_name": "google/t5-v1_1-large",
    "unets": [
      {"dim": 4, "dim_mults": [1, 2], "num_resnet_blocks": 1, "layer_attns": [false, true], "attn_heads": 2},
      {"dim": 4, "dim_mults": [1, 2], "num_resnet_blocks": [0, 1], "layer_cross_attns": [false, true], "attn_heads": 2},
      {"dim": 4, "dim_mults": [1], "layer_attns": false}
    ]
  },
  "trainer": {"lr": 1e-4},
  "dataset_name": "owner/pictures", "dataset": {"batch_size": 2, "shuffle": true},
  "image_label": null, "url_label": "URL", "text_label": "TEXT",
  "checkpoint_path": "./imagen.pt", "sample_at_every": 100, "save_at_every": 1000, "validate_at_every": 1000,
  "sample_texts": ["a red circle, large"]
})";

class ImagenJsonTest : public ImagenFilesTest {
 protected:
  using Edits = std::vector<std::pair<std::string_view, std::string_view>>;

  Path Write(const Edits& edits) const {
    Put(root / "imagen.json", absl::StrReplaceAll(kCascade, edits));
    return root / "imagen.json";
  }
  absl::StatusOr<Recipe> Read(const Edits& edits) { return LoadRecipe(Write(edits), {}, notes); }

  std::vector<std::string> notes;
};

TEST_F(ImagenJsonTest, ACascadeTrainsAsARecipe) {
  const Path t5 = TinyT5();
  for (int i = 0; i < 4; ++i) {
    const std::string name = absl::StrCat(i, ".png");
    ASSERT_OK(WritePicture(root / "pictures" / name, Pattern(name, {3, 16, 16}).abs()));
  }
  Put(root / "pictures/metadata.csv", "file_name,TEXT\n0.png,a\n1.png,b\n2.png,c\n3.png,d\n");
  const Path json = Write({{"google/t5-v1_1-large", t5.string()},
                           {"owner/pictures", (root / "pictures").string()},
                           {R"(null, "url_label": "URL")", R"("image", "url_label": null)"}});
  ASSERT_THAT(Execute("train", {"--config", json, "--output_dir", root / "run", "train.epochs=1",
                                "data.index_dir=" + root.string()}),
              Ends(0, "unet3/samples/step_2.png"));
  ASSERT_THAT(Execute("sample", {"--checkpoint", root / "run", "--prompt=a", "--out", root / "out.npy"}), Ends(0, ""));
  EXPECT_EQ(LoadNpy(root / "out.npy").sizes(), at::IntArrayRef({1, 3, 16, 16}));
}

TEST_F(ImagenJsonTest, PythonsDefaultsApply) {
  ASSERT_OK_AND_ASSIGN(const Recipe recipe, Read({{R"("cond_drop_prob": 0.1,)", ""}}));
  ASSERT_EQ(recipe.stage_size(), 3);
  Config expected;
  ASSERT_OK(ParseText(R"(
      imagen {
        unet { dim: 4 dim_mults: 1 layer_attns: false attn_heads: 16 attn_dim_head: 32 cond_on_text: true
               text_embed_dim: 1024 }
        diffusion { noise_schedule: linear } sampler { steps: 2 } cond_drop_prob: 0.5
        upsampler { from_size: 8 nearest: true crop_size: 8 }
      }
      encoder { t5: "google/t5-v1_1-large" }
      data { url: "hf://datasets/owner/pictures" splits { train: 1 val: 0 test: 0 } image_size: 16 shuffle: true }
      train { global_batch_size: 2 micro_batch_size: 1 epochs: 50 }
      optimizer { lr: 1e-4 weight_decay: 0 max_grad_norm: 0 } ema { beta: 0.9999 }
      validation { samples: 0 } grid { every_steps: 100 pictures: 0 prompts: "a red circle, large" }
      checkpoint { every_steps: 1000 })",
                      "", expected));
  EXPECT_EQ(PrintText(recipe.stage(2).config()), PrintText(expected));
  EXPECT_EQ(recipe.stage(1).config().imagen().diffusion().noise_schedule(), ContinuousConfig::cosine);
  for (const char* note : {"img2dataset", "checkpoint_path has no effect", "validate_at_every has no effect",
                           "save_at_every counts steps", "max_batch_size is 1"})
    EXPECT_THAT(notes, Contains(HasSubstr(note)));
}

TEST_F(ImagenJsonTest, ANullUnetKeepsItsPlaceAndElucidatedKeysAreRead) {
  ASSERT_OK_AND_ASSIGN(
      const Recipe recipe,
      Read(
          {{"original", "elucidated"},
           {R"("timesteps")", R"("S_churn": [1, 2, 3], "P_mean": -1, "num_sample_steps")"},
           {R"({"dim": 4, "dim_mults": [1, 2], "num_resnet_blocks": 1, "layer_attns": [false, true], "attn_heads": 2})",
            R"({"is_null": true})"},
           {R"("lr": 1e-4)",
            R"("lr": 1, "warmup_steps": 4, "only_train_unet_number": 3, "split_valid_from_train": true)"}}));
  const auto stage = [](const char* name, bool skip) {
    return AllOf(testing::Property(&Recipe::Stage::name, name), testing::Property(&Recipe::Stage::skip, skip));
  };
  ASSERT_THAT(recipe.stage(), ElementsAre(stage("unet2", true), stage("unet3", false)));
  const Config& second = recipe.stage(0).config();
  EXPECT_EQ(second.imagen().upsampler().from_size(), 4);
  EXPECT_EQ(second.imagen().elucidated().s_churn(), 2);
  EXPECT_EQ(second.imagen().elucidated().p_mean(), -1);
  EXPECT_EQ(second.imagen().sampler().steps(), 3);
  EXPECT_EQ(second.data().splits().val(), 0.025);
  EXPECT_EQ(second.validation().every_steps(), 1000);
  EXPECT_THAT(notes, Contains(HasSubstr("optimizer.lr=0.25")));
}

TEST_F(ImagenJsonTest, WhatCannotBeDoneIsRefusedByName) {
  for (const auto& [from, to, message] :
       {std::tuple{R"("video": false)", R"("video": true)", "imagen.video is true"},
        {R"("video": false)", R"("resize_mode": "bilinear")", "imagen.resize_mode must be nearest"},
        {R"("video": false)", R"("auto_normalize_img": false)", "imagen.auto_normalize_img is false"},
        {R"("video": false)", R"("sigma_max": 9)", "unknown key imagen.sigma_max"},
        {R"("dim_mults": [1],)", R"("cond_images_channels": 3,)", "imagen.unets[2].cond_images_channels"},
        {R"("dim_mults": [1],)", R"("resnet_groups": 8,)", "imagen-pytorch 1.x"},
        {R"("dim_mults": [1],)", R"("dim_mult": [1],)", "dim_mults"},
        {R"("lr": 1e-4)", R"("weight_decay": 0.1)", "trainer.weight_decay is set"},
        {R"("lr": 1e-4)", R"("lr": [1, 2])", "trainer.lr has no value for U-Net 3"},
        {R"("lr": 1e-4)", R"("lr": [1, 2, 3, 4])", "trainer.lr has 4 values"},
        {R"("lr": 1e-4)", R"("only_train_unet_number": 4)", "must be from 1 to 3"},
        {R"("batch_size": 2,)", "", "dataset.batch_size is missing"},
        {"[4, 8, 16]", "[4, 8]", "imagen.image_sizes must have 3 sizes"},
        {"[null, 4, 8]", "4", "imagen.random_crop_sizes must be a list that starts with null"},
        {"original", "video", "type must be original or elucidated"}}) {
    EXPECT_THAT(Read({{from, to}}), IsBadInput(message));
  }
  Put(root / "null.json", R"({"imagen": {"unets": [{"is_null": true}], "image_sizes": [4]}})");
  EXPECT_THAT(LoadRecipe(root / "null.json", {}, notes), IsBadInput("at least one U-Net that is not null"));
}

}  // namespace
}  // namespace dalle2
