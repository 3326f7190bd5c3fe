#include "dalle2/io/image/image.h"
#include "dalle2/testing/files.h"
#include "dalle2/testing/status.h"
#include "dalle2/tests/runs.h"
#include "dalle2/tests/thread_ranks.h"
#include "dalle2/tracking/grid_cells.h"

namespace dalle2 {
namespace {

using testing::HasSubstr;

constexpr const char* kPrompts = R"(grid={pictures: 2 every_steps: 1 prompts: ["a, b", "<i>c", "d 4"]})";

class GridTest : public RunTest {
 protected:
  using RunTest::RunTest;

  absl::Status Run(const std::string& run, const Arguments& more) const {
    const Arguments usual = {"train.steps=2",      "validation.samples=0",      "optimizer.lr=0.1",
                             "train.bitwise=true", "train.global_batch_size=4", "train.micro_batch_size=1"};
    return TrainOnThreads(root / "tiny.textproto", root / run, usual + more);
  }
  std::string Grid(const std::string& run) const { return Contents(root / run / "samples/step_2.png"); }
  std::vector<GridCell> Cells(const std::string& run) const {
    const std::string png = Grid(run);
    return DecodeGridCells(PngNote(png, kGridCellsNote));
  }
  // [height, width, 3]
  at::Tensor Pixels(const std::string& run) const {
    Image grid = DecodeImage(Grid(run)).value();
    return at::from_blob(grid.pixels.data(), {grid.height, grid.width, 3}, at::kByte).clone();
  }
  at::Tensor Generated(const std::string& run, int cell) const {
    const GridCell::Square square = Cells(run).at(cell).generated;
    return Pixels(run).narrow(0, square.top, square.side).narrow(1, square.left, square.side);
  }
};

class PromptedFamilyTest : public GridTest, public testing::WithParamInterface<const char*> {
 protected:
  PromptedFamilyTest() : GridTest(GetParam()) {}

  static Arguments Settings() {
    // After two steps, only strong guidance lets a prompt change which tokens are chosen.
    if (std::string_view(GetParam()) == "dalle") return {"dalle.sampler.cond_scale=100"};
    // The decoder's stored embeddings give way to a CLIP.
    if (std::string_view(GetParam()) != "decoder") return {};
    return {"data.image_embeddings_url=", "decoder.unet.image_embed_dim=8", "encoder.clip=" + TinyClip().string()};
  }
};

INSTANTIATE_TEST_SUITE_P(Each, PromptedFamilyTest, testing::Values("decoder", "imagen", "dalle"),
                         [](const auto& info) { return info.param; });

TEST_P(PromptedFamilyTest, PromptsOnlyAddToTheGridAndAreTheSameOnAnyRanks) {
  const Arguments settings = Settings();
  ASSERT_OK(Run("plain", settings));
  ASSERT_OK(Run("one", settings + Arguments{kPrompts}));
  EXPECT_TRUE(SameBits(SavedState(root / "one"), SavedState(root / "plain")));
  const at::Tensor plain = Pixels("plain");
  EXPECT_THAT(plain.sizes(), testing::ElementsAre(2 * 66 + 2, 2 * 66 + 2, 3));
  EXPECT_TRUE(at::equal(Pixels("one").narrow(0, 0, plain.size(0)).narrow(1, 0, plain.size(1)), plain));
  ASSERT_EQ(Cells("one").size(), 5);
  EXPECT_THAT(Contents(root / "one/report.html"), HasSubstr("<figcaption>&lt;i&gt;c</figcaption>"));

  ASSERT_OK(Run("two", settings + Arguments{kPrompts, "--nproc=2", "parallel.zero_stage=3"}));
  EXPECT_EQ(Grid("two"), Grid("one"));
  // A pipeline cannot be bitwise, so a pixel may round to the next level.
  ASSERT_OK(
      Run("piped", settings + Arguments{kPrompts, "--nproc=2", "parallel.pipeline_stages=2", "train.bitwise=false"}));
  EXPECT_LE((Generated("piped", 4).to(at::kInt) - Generated("one", 4)).abs().max().item<int>(), 1);

  // An image depends on its own prompt and place, and not on the rest of the grid.
  ASSERT_OK(Run("other", settings + Arguments{R"(grid={pictures: 0 prompts: ["z y x", "<i>c"]})"}));
  EXPECT_FALSE(at::equal(Generated("other", 0), Generated("one", 2)));
  EXPECT_TRUE(at::equal(Generated("other", 1), Generated("one", 3)));
}

TEST_F(GridTest, StoredEmbeddingsOfAnUnknownClipCannotBePrompted) {
  EXPECT_THAT(Run("run", {kPrompts}), IsBadInput("Name it with encoder.clip"));
  EXPECT_FALSE(Exists(root / "run/checkpoints/step_2"));
}

TEST_F(GridTest, StoredEmbeddingsArePromptedWithTheClipThatMadeThem) {
  const Arguments live = {"data.image_embeddings_url=", "decoder.unet.image_embed_dim=8",
                          "encoder.clip=" + TinyClip().string(), kPrompts};
  ASSERT_THAT(
      Execute("embed", {"--layout=ordered", "--out", root / "embeds", "data.url=" + data.data().string(), live[2]}),
      Ends(0, ""));
  ASSERT_OK(Run("named", live + Arguments{"data.image_embeddings_url=" + (root / "embeds").string()}));
  ASSERT_OK(Run("found", live + Arguments{"data.image_embeddings_url=" + (root / "embeds").string(), "encoder.clip="}));
  EXPECT_EQ(Cells("found").size(), 5);
  EXPECT_EQ(Grid("found"), Grid("named"));
}

TEST_F(GridTest, AModelThatReadsNoCaptionsStillShowsThem) {
  ASSERT_OK(Run("decoder", {}));
  ASSERT_OK(Run("dalle", AsFamily("dalle")));
  for (int i = 0; i < 2; ++i) {
    EXPECT_NE(Cells("dalle").at(i).caption, "");
    EXPECT_EQ(Cells("decoder").at(i).caption, Cells("dalle").at(i).caption);
  }
}

TEST_F(GridTest, AModelThatCannotBePromptedSaysWhy) {
  const Arguments brief = {"train.steps=2", "validation.samples=0", kPrompts};
  const Finished upsampler = Train("upsampler", AsFamily("upsampler") + brief + Arguments{"data.splits={}"});
  EXPECT_THAT(upsampler, Ends(0, "no effect on this model: it enlarges images of 4 pixels"));
  EXPECT_THAT(upsampler.output, testing::Not(HasSubstr("Raise data.splits.val")));
  EXPECT_EQ(Cells("upsampler").size(), 2);
  const Arguments unconditional = {
      "decoder.unet.image_embed_dim=", "data.image_embeddings_url=", "decoder.sampler.cond_scale=1"};
  EXPECT_THAT(Train("unconditional", unconditional + brief), Ends(0, "it reads neither text nor image embeddings"));
}

TEST(GridCellsTest, ANoteWithASquareOutOfRangeIsIgnored) {
  EXPECT_EQ(DecodeGridCells(R"([{"caption": "a", "generated": [0, 0, 8]}])").at(0).generated.side, 8);
  EXPECT_THAT(DecodeGridCells(R"([{"caption": "a", "generated": [0, 0, 4294967304]}])"), testing::IsEmpty());
}

}  // namespace
}  // namespace dalle2
