// Built-in configs by their names, and a run's resolved_config.textproto as the config of other runs.
#include "dalle2/config/fields.h"
#include "dalle2/families/make_task.h"
#include "dalle2/recipes/built_in_files.h"
#include "dalle2/recipes/load_config.h"
#include "dalle2/recipes/recipe_of_run.h"
#include "dalle2/testing/files.h"
#include "dalle2/testing/status.h"
#include "dalle2/tests/runs.h"
#include "dalle2/tests/thread_ranks.h"
#include "dalle2/training/run_folder.h"

namespace dalle2 {
namespace {

using ::testing::HasSubstr;

TEST(BuiltInTest, GoesByItsBareNameUnlessAFileHasIt) {
  const Path before = std::filesystem::current_path();
  std::filesystem::current_path(NewFolder());
  Put("decoder_small", "seed: 5");
  Put("generic", "account: 'a'");
  Put("demo_imagen/metrics.jsonl", "");
  EXPECT_EQ(ReadConfigText("demo_imagen").value(), BuiltInFiles().at("configs/demo_imagen.textproto"));
  EXPECT_EQ(ReadSiteText("aws_p4d").value(), BuiltInFiles().at("configs/sites/aws_p4d.textproto"));
  EXPECT_EQ(ReadConfigText("decoder_small").value(), "seed: 5");
  EXPECT_EQ(ReadSiteText("generic").value(), "account: 'a'");
  EXPECT_THAT(ReadConfigText("demo_dale2").status(), IsBadInput("Did you mean demo_dalle2?"));
  EXPECT_THAT(ReadConfigText("aws_p4d").status(), IsBadInput("These are built in: dalle_256px, decoder_64px,"));
  EXPECT_THAT(ReadConfigText("my/decoder_64px.textproto").status(), IsBadInput("of that name is decoder_64px."));
  EXPECT_THAT(ReadSiteText("juwels").status(), IsBadInput("juwels_booster, juwels_v100."));
  std::filesystem::current_path(before);
}

TEST(BuiltInTest, AMistypedOverrideGetsAKeyOfTheRecipesModels) {
  const auto load = [](const std::string& text) { return LoadOneConfig("demo_dalle2", "", {text}).status(); };
  EXPECT_THAT(load("unet.dim=8"), IsBadInput("Did you mean decoder.unet.dim?"));
  EXPECT_THAT(load("prior:guidance=2"), IsBadInput("Did you mean prior.sampler.cond_scale?"));
  EXPECT_THAT(load("imagen.unet.dim=8"),
              IsBadInput("another kind of model than is there. Did you mean decoder.unet.dim?"));
}

std::string Resolved(const Path& file, const std::string& stage, const Arguments& overrides) {
  return PrintText(MakeTask(LoadOneConfig(file, stage, overrides).value(), at::kCPU).value().config);
}

TEST(ResolvedConfigTest, ASweepFromItEqualsASweepFromTheOriginal) {
  const std::vector<std::tuple<std::string, std::string, Arguments>> sweeps = {
      {"demo_dalle2",
       "decoder",
       {"decoder.unet.dim=32", "decoder.unet.dim_mults=1,2,2", "decoder.unet.attn_dim_head=8"}},
      {"demo_dalle2", "decoder", {"decoder.diffusion.learned_variance=true"}},
      {"demo_dalle2", "prior", {"prior.net.dim=64", "prior.diffusion.prediction=noise"}},
      {"demo_dalle2", "clip", {"clip.vision.width=64"}},
      {"demo_dalle1", "dalle", {"dalle.depth=9"}},
      {"imagen_256px", "", {"imagen.unet.dim=64"}},
  };
  for (const auto& [name, stage, overrides] : sweeps) {
    ASSERT_OK_AND_ASSIGN(const Config given, LoadOneConfig(name, stage, {"data.url=a"}));
    ASSERT_OK_AND_ASSIGN(const Task task, MakeTask(given, at::kCPU));
    const Path run = NewFolder();
    ASSERT_OK(WriteResolvedConfig(run, task.given, task.config));
    EXPECT_EQ(Resolved(run / kResolvedConfigName, "", overrides),
              Resolved(name, stage, overrides + Arguments{"data.url=a"}));

    // A run that was killed before its first save is known by this file alone.
    Put(run / "metrics.jsonl", "{}\n");
    EXPECT_THAT(LastingDifferences(ConfigOfRun(run).value().value(), task.config), testing::IsEmpty());
  }
}

using ResolvedRunTest = RunTest;

TEST_F(ResolvedRunTest, ShowsWhatWasDerivedResumesItsRunAndIsInheritedByABranch) {
  const Path file = root / "run" / kResolvedConfigName;
  ASSERT_OK(TrainOnThreads(root / "tiny.textproto", root / "run",
                           {"--nproc=2", "--max_steps=1", "train.global_batch_size=", "train.batch_size_per_rank=3",
                            "decoder.unet.cond_dim=8", "validation.samples=0", "grid.pictures=0"}));
  EXPECT_THAT(Contents(file), HasSubstr("#     init_dim: 8\n"));
  EXPECT_THAT(Contents(file), HasSubstr("#   global_batch_size: 6\n"));
  ASSERT_OK(TrainOnThreads(file, root / "run", {"--max_steps=2"}));
  EXPECT_EQ(NewestManifest(root / "run").value().value().config().train().global_batch_size(), 6);

  // The user's own cond_dim stays, though it equals the default.
  EXPECT_THAT(Resolved(file, "", {"decoder.unet.dim=16"}), AllOf(HasSubstr("init_dim: 16"), HasSubstr("cond_dim: 8")));
  std::vector<std::string> notes;
  ASSERT_OK_AND_ASSIGN(const Recipe branch,
                       LoadRecipeOfRun("", {.folder = root / "branch", .from = root / "run"}, {}, notes));
  EXPECT_EQ(PrintText(branch.stage(0).config().decoder()), PrintText(LoadOneConfig(file, "", {}).value().decoder()));
}

}  // namespace
}  // namespace dalle2
