// From captions to images, as a user meets it: pretrained CLIPs, `embed`, recipes and `sample`.

#include "absl/strings/substitute.h"
#include "dalle2/checkpoint/checkpoint.h"
#include "dalle2/config/config.pb.h"
#include "dalle2/io/formats/npy.h"
#include "dalle2/io/formats/parquet.h"
#include "dalle2/io/formats/tar.h"
#include "dalle2/io/image/image.h"
#include "dalle2/testing/files.h"
#include "dalle2/testing/recording.h"
#include "dalle2/testing/status.h"
#include "dalle2/tests/runs.h"
#include "nlohmann/json.hpp"

namespace dalle2 {
namespace {

using ::testing::AllOf;
using ::testing::HasSubstr;
using ::testing::Not;

// testdata/clip has what open_clip and transformers make of four images and captions, with weights of these shapes.
TEST(PretrainedTest, BothKindsOfFolderGiveTheirLibrarysEmbeddings) {
  const Path recorded = "dalle2/tests/testdata/clip";
  for (const auto& [kind, file] :
       {std::pair{"open_clip", "open_clip_model.safetensors"}, {"transformers", "model.safetensors"}}) {
    Config unused;
    const Recording recording = LoadRecording(recorded / absl::StrCat(kind, ".safetensors"), unused);
    const nlohmann::json about = nlohmann::json::parse(recording.metadata.at("folder"));
    const Path root = NewFolder();
    for (const auto& [name, contents] : about["files"].items()) Put(root / "clip" / name, contents.dump());
    TensorMap weights;
    for (const auto& [name, shape] : about["shapes"].items())
      weights[name] = PatternWeight(name, shape.get<std::vector<int64_t>>());
    ASSERT_OK(WriteSafetensors(root / "clip" / file, weights));
    Members members;
    for (int i = 0; i < 4; ++i) {
      members.emplace_back(absl::StrCat(i, ".png"), Contents(recorded / absl::StrCat(i, ".png")));
      members.emplace_back(absl::StrCat(i, ".txt"), about["captions"][i]);
    }
    Put(root / "0.tar", EncodeTar(members));
    const Arguments embed = {"--layout=ordered", "--out", root, "data.url=" + root.string(),
                             "encoder.clip=" + (root / "clip").string()};
    ASSERT_THAT(Execute("embed", embed), Ends(0, "4 samples"));
    // They are stored as float16, and ATen's resize may differ from Pillow's by one of 255 levels.
    EXPECT_TRUE(Close(LoadNpy(root / "text_emb_0.npy"), recording.tensors.at("text_embed"), 1e-3)) << kind;
    EXPECT_TRUE(Close(LoadNpy(root / "img_emb_0.npy"), recording.tensors.at("image_embed"), 2e-3)) << kind;

    const std::string bytes = Contents(root / "clip" / file);
    Put(root / "clip" / file, bytes.substr(0, bytes.size() - 1));
    EXPECT_THAT(Execute("embed", embed), Ends(2, absl::StrCat(file, " is cut short")));
    weights.erase(weights.begin());
    ASSERT_OK(WriteSafetensors(root / "clip" / file, weights));
    EXPECT_THAT(Execute("embed", embed), Ends(2, absl::StrCat(file, " has no ")));
  }
}

class EmbedTest : public RunTest {
 protected:
  EmbedTest() : RunTest("prior") {}

  Finished Embed(const std::string& out, const Arguments& more = {}) const {
    return Execute("embed", Arguments{"--config", root / "tiny.textproto", "--out", root / out} + more);
  }

  // Trains a prior, and returns overrides that hold a run at its weights. Two such runs differ only by their data, and
  // Adam cannot magnify the rounding of embeddings to 16 bits.
  Arguments SameWeightsInEveryStep(const Arguments& options = {}) const {
    EXPECT_THAT(Train("trained", options), Ends(0, "Saved"));
    return options + Arguments{"train.init_from=" + (root / "trained").string(), "optimizer.lr=0"};
  }
};

TEST_F(EmbedTest, RanksAndRestartsWriteTheSameFiles) {
  ASSERT_THAT(Embed("one"), Ends(0, ""));
  ASSERT_THAT(Embed("two", {"--nproc=2"}), Ends(0, ""));
  std::filesystem::remove(root / "two/img_emb/img_emb_000001.npy");
  EXPECT_THAT(Embed("two", {"--nproc=3"}), Ends(0, ""));
  EXPECT_THAT(Process({"diff", "-r", root / "one", root / "two"}).Wait(), Ends(0, ""));
  EXPECT_THAT(Embed("two"), AllOf(Ends(0, "done"), Not(Ends(0, "Wrote"))));
  EXPECT_THAT(Embed("two", {"encoder.clip=" + TinyClip("other").string()}), Ends(2, "another encoder"));
}

TEST_F(EmbedTest, StoredEmbeddingsTrainAsThoseMadeOnTheFly) {
  Members members = data.MembersOf(1);
  std::ranges::reverse(members);
  members.erase(members.begin() + 4, members.begin() + 6);
  Put(data.tar(1), EncodeTar(members));
  ASSERT_THAT(Embed("ordered", {"--layout=ordered"}), Ends(0, ""));
  EXPECT_FALSE(LoadNpy(root / "ordered/img_emb_00001.npy")[4].any().item<bool>());
  const Arguments plain = SameWeightsInEveryStep({"prior.condition_on_text_encodings=false"});
  const Arguments stored = {"data.image_embeddings_url=" + (root / "ordered").string(),
                            "data.text_embeddings_url=" + (root / "ordered").string()};
  ASSERT_THAT(Train("fly", plain), Ends(0, "CLIP encodes the images and the captions"));
  ASSERT_THAT(Train("stored", plain + stored + Arguments{"encoder.clip="}), Ends(0, ""));
  for (const auto& [step, loss] : Metric(root / "fly"))
    EXPECT_NEAR(Metric(root / "stored").at(step), loss, 2e-3 * loss);
  // The checkpoint knows the CLIP from the embeddings' folder.
  EXPECT_THAT(Execute("sample", {"--checkpoint", root / "stored", "--prompt=a", "--out", root / "a.npy"}),
              Ends(0, "Wrote"));
  EXPECT_THAT(Train("mixed", plain + stored + Arguments{"encoder.clip=" + TinyClip("other").string()}),
              Ends(2, "stored embeddings were made by another"));
}

TEST_F(EmbedTest, RowsAreJoinedToShardsAndFoldersByKey) {
  for (int shard = 0; shard < 3; ++shard) {
    for (const auto& [name, contents] : data.MembersOf(shard)) Put(root / "folder" / name, contents);
  }
  const Arguments same_weights = SameWeightsInEveryStep();
  for (const Path& source : {data.data(), root / "folder"}) {
    const std::string name = source.filename();
    const Arguments options = {"data.url=" + source.string(), "data.index_dir=" + root.string()};
    ASSERT_THAT(Embed(name + ".rows", options), Ends(0, ""));
    ASSERT_THAT(Train(name + ".fly", options + same_weights), Ends(0, ""));
    ASSERT_THAT(
        Train(name + ".stored",
              options + same_weights + Arguments{"data.image_embeddings_url=" + (root / (name + ".rows")).string()}),
        Ends(0, "CLIP encodes the captions"));
    for (const auto& [step, loss] : Metric(root / (name + ".fly")))
      EXPECT_NEAR(Metric(root / (name + ".stored")).at(step), loss, 2e-3 * loss);
  }
  Put(root / "data.rows/metadata/metadata_000001.parquet",
      Contents(root / "data.rows/metadata/metadata_000000.parquet"));
  // Two files of rows now have the first shard's keys. The record says which is that shard's own.
  const Arguments joined = {"data.url=" + data.data().string(),
                            "data.image_embeddings_url=" + (root / "data.rows/img_emb").string()};
  EXPECT_THAT(Execute("inspect", joined),
              AllOf(Ends(0, "samples: 14"), Ends(0, "0 rows of data.image_embeddings_url have its key")));
  EXPECT_THAT(Execute("inspect", joined + Arguments{"data.order_version=1"}),
              AllOf(Ends(0, "samples: 7"), Ends(0, "2 rows of data.image_embeddings_url have its key")));
}

TEST_F(EmbedTest, APriorReportsTheSimilaritiesOfItsRows) {
  ASSERT_THAT(Embed("rows"), Ends(0, ""));
  const Arguments rows = {"data.url=" + (root / "rows").string(), "data.splits={train: 0.6667 val: 0.3333 test: 0}",
                          "data.order_version=1", "--nproc=2"};
  ASSERT_THAT(Train("run", rows), Ends(0, "CLIP encodes the captions"));
  // That order splits by range, and the last third of the rows is the last file.
  const at::Tensor cosines = at::cosine_similarity(LoadNpy(root / "rows/img_emb/img_emb_000002.npy"),
                                                   LoadNpy(root / "rows/text_emb/text_emb_000002.npy"));
  EXPECT_NEAR(Metric(root / "run", "val_caption_to_image").at(12), cosines.mean().item<double>(), 1e-3);
  for (const char* name :
       {"val_loss", "val_loss_ema", "val_predicted_to_image", "val_predicted_to_caption", "val_predicted_to_unrelated"})
    EXPECT_EQ(Metric(root / "run", name).size(), 3) << name;
  EXPECT_GT(Metric(root / "run", "val_predicted_to_image").at(12),
            Metric(root / "run", "val_predicted_to_image").at(4));

  Put(root / "rows/metadata/metadata_000001.parquet", EncodeParquet({{"caption", {"a"}}}));
  EXPECT_THAT(Train("run", rows), Ends(2, "metadata_000001.parquet has 1 rows"));
}

class RecipeTest : public testing::Test {
 protected:
  static void SetUpTestSuite() {
    root = NewFolder();
    const std::string unet =
        "dim: 8 dim_mults: 1 num_resnet_blocks: 0 resnet_groups: 2 attn_heads: 1 init_cross_embed: false";
    Put(root / "recipe.textproto", absl::Substitute(R"(
        all { data {url: "builtin:shapes" image_size: 4} encoder {clip: "stage:clip"} train {global_batch_size: 4 steps: 6 threads: 1} optimizer {lr: 0.01}
              ema {enabled: false} validation {samples: 0} grid {pictures: 0} }
        stage { name: "clip" config { clip {embed_dim: 8 vision {width: 8 layers: 1 patch_size: 2} text {width: 8 layers: 1 context_length: 6}} } }
        stage { name: "prior" config { prior {net {dim: 8 depth: 1 max_text_len: 6} sampler {steps: 3}} } }
        stage { name: "base" config { decoder {unet {$0 image_embed_dim: 8 cond_on_text_encodings: true text_embed_dim: 8 max_text_len: 6} diffusion {prediction: v} sampler {steps: 3}} } }
        stage { name: "large" config { decoder {unet {$0} upsampler {from_size: 4} diffusion {prediction: v} sampler {steps: 2}} data {image_size: 8} } }
        prompts: ["a red circle", "a <blue> square"])",
                                                    unet));
    ASSERT_THAT(Train("run"), Ends(0, "prompts.png"));
  }

  static Finished Train(const std::string& run, const Arguments& more = {}) {
    return Execute("train", Arguments{"--config", root / "recipe.textproto", "--output_dir", root / run} + more);
  }
  static Finished Sample(const Arguments& more) {
    return Execute("sample", Arguments{"--checkpoint=run"} + more, {{"BUILD_WORKING_DIRECTORY", root}});
  }
  static at::Tensor Pictures(const Arguments& more) {
    EXPECT_THAT(Sample(more + Arguments{"--out=out.npy"}), Ends(0, "Wrote"));
    return LoadNpy(root / "out.npy");
  }

  static inline Path root;
};

TEST_F(RecipeTest, StagesRunApartOrInterruptedGiveTheSamePictures) {
  EXPECT_THAT(Train("parts", {"--stage=prior"}), Ends(2, "parts/clip does not exist"));
  EXPECT_THAT(Train("parts", {"--max_steps=2"}),
              AllOf(Ends(0, "clip/checkpoints/step_2"), Not(Ends(0, "Stage prior"))));
  EXPECT_THAT(Train("parts", {"base:train.deterministic=false"}), Ends(2, "stages clip and base differ"));
  for (const char* stage : {"--stage=large", "--stage=clip", "--stage=base"})
    ASSERT_THAT(Train("parts", {stage}), Ends(0, "step 6/6"));
  ASSERT_THAT(Train("parts"), Ends(0, "prompts.png"));
  EXPECT_EQ(Contents(root / "parts/samples/prompts.png"), Contents(root / "run/samples/prompts.png"));
  // Its labels are dark on white, under images that are enlarged to 96 pixels.
  const Image grid = DecodeImage(Contents(root / "run/samples/prompts.png")).value();
  EXPECT_GT(std::count_if(grid.pixels.begin() + 3 * 98 * grid.width, grid.pixels.end(),
                          [](uint8_t level) { return level < 128; }),
            300);

  // More training makes it another CLIP.
  EXPECT_THAT(Train("parts", {"train.steps=7"}), Ends(2, "stage prior was trained with this stage's weights"));
  EXPECT_FALSE(Exists(root / "parts/clip/checkpoints/step_7"));
  EXPECT_THAT(Train("parts", {"--stage=clip", "train.steps=7"}),
              Ends(0, "cannot be used if this one takes more steps"));
  EXPECT_THAT(Train("parts", {"clip:train.steps=7"}), Ends(2, "the checkpoint was trained with another"));
  EXPECT_THAT(Sample({"--checkpoint=parts", "--prompt=a"}), Ends(2, "and sampling has another"));
  EXPECT_THAT(Execute("inspect", {"--checkpoint", root / "parts"}),
              AllOf(Ends(0, "model: upsampler"), Ends(0, "source: stage:clip")));
}

TEST_F(RecipeTest, APromptsPictureDependsOnItsSeedAndNotOnTheBatch) {
  Put(root / "prompts.txt",
      "\xEF\xBB\xBF"
      "a red circle\r\n\r\na blue square\r\n");
  const Arguments base = {"--prompts=prompts.txt", "--count=3"};
  const at::Tensor pictures = Pictures(base);
  EXPECT_THAT(pictures.sizes(), testing::ElementsAre(6, 3, 8, 8));
  EXPECT_TRUE(
      Close(Pictures(base + Arguments{"--batch_size=4", "--checkpoint=run/large,run/prior,run/base"}), pictures, 1e-4));
  EXPECT_TRUE(Close(Pictures({"--prompt=a red circle"})[0], pictures[0], 1e-4));
  for (const char* other : {"--seed=1", "--best_of=5", "--prior_steps=4", "--steps=3,3", "--cond_scale=3"})
    EXPECT_FALSE(at::equal(Pictures(base + Arguments{other}), pictures)) << other;

  ASSERT_THAT(Sample({"--prompt=../a café; rm", "--seed=42"}), Ends(0, "Wrote a_caf_rm.png"));
  EXPECT_THAT(Contents(root / "a_caf_rm.png"),
              AllOf(HasSubstr(std::string("prompt\0\0\0\0\0../a café; rm", 25)), HasSubstr(std::string("seed\0\0\0\0\0"
                                                                                                       "42",
                                                                                                       11))));
  EXPECT_THAT(Sample({"--prompt=../a café; rm"}), Ends(0, "Wrote a_caf_rm_2.png"));
}

TEST_F(RecipeTest, VariesEnlargesAndInpaintsAPicture) {
  const at::Tensor pixels = (Pattern("picture", {8, 8, 3}).abs() * 255).to(at::kByte);
  Put(root / "in.png", EncodePng({8, 8, 3, {pixels.data_ptr<uint8_t>(), pixels.data_ptr<uint8_t>() + 192}}));
  Put(root / "mask.png", EncodePng({8, 8, 1, [] {
                                      std::vector<uint8_t> levels(64);
                                      std::fill_n(levels.begin(), 32, 255);
                                      return levels;
                                    }()}));
  const at::Tensor picture = pixels.permute({2, 0, 1}) / 255.0;
  const at::Tensor inpainted = Pictures({"--inpaint=in.png", "--mask=mask.png", "--prompt=a"})[0];
  EXPECT_TRUE(Close(inpainted.slice(1, 4), picture.slice(1, 4), 1e-6));
  EXPECT_FALSE(Close(inpainted.slice(1, 0, 4), picture.slice(1, 0, 4), 0.1));
  EXPECT_FALSE(at::equal(Pictures({"--image=in.png"}), Pictures({"--image=mask.png"})));
  // A cascade is its stages, one after the other.
  SaveNpy(root / "small.npy", Pictures({"--checkpoint=run/prior,run/base", "--prompt=a"}));
  EXPECT_TRUE(at::equal(Pictures({"--upsample=small.npy"}), Pictures({"--prompt=a"})));
  EXPECT_THAT(Pictures({"--upsample=in.png"}).sizes(), testing::ElementsAre(1, 3, 8, 8));
}

TEST_F(RecipeTest, EachMistakeIsNamed) {
  const std::vector<std::pair<Arguments, std::string>> cases = {
      {{"--prompt=a", "encoder.clip=" + TinyClip().string()}, "the checkpoint was trained with the CLIP stage:clip"},
      {{"--prompt=a", "--checkpoint=run/base"}, "--prompt with a prior"},
      {{"--prompt=a", "--checkpoint=run/large"}, "is an upsampler"},
      {{"--prompt=a", "--checkpoint=run/prior"}, "has no decoder"},
      {{"--prompt=a", "--checkpoint=run/clip"}, "has no decoder"},
      {{"--prompt=a", "--steps=1,2,3"}, "one for each of the 2"},
      {{"--prompt=a", "--cond_scale=2,2"}, "guidance needs"},
      {{"--prompt=a", "red"}, "Put quotes around a prompt"},
      {{"--inpaint=a.png"}, "--inpaint and --mask go together"},
      {{"--image=recipe.textproto"}, "recipe.textproto: it is not a JPEG"}};
  for (const auto& [arguments, message] : cases) EXPECT_THAT(Sample(arguments), Ends(2, message));
}

}  // namespace
}  // namespace dalle2
