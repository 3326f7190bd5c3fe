#include "dalle2/tests/stored_runs.h"

#include "dalle2/testing/files.h"
#include "dalle2/testing/recording.h"

namespace dalle2 {
namespace {

TEST_P(StoredRun, SamplesAndResumesAsTheReleaseDid) {
  const Path stored = Path("dalle2/tests/testdata/release") / GetParam();
  const Path checkpoint = absl::StrCat("checkpoints/step_", kStoredStep);
  for (const char* name : {"manifest.textproto", "part-00000.safetensors"})
    Put(root / "run" / checkpoint / name, Contents(stored / checkpoint / name));

  if (const Arguments inputs = SampleInputs(); !inputs.empty()) {
    const Arguments flags = {"--checkpoint", root / "run", "--out", root / "samples.npy"};
    ASSERT_THAT(Execute("sample", flags + inputs + Encoders()), Ends(0, "Wrote"));
    EXPECT_TRUE(Close(LoadNpy(root / "samples.npy"), LoadNpy(stored / "samples.npy"), 1e-3));
  }

  Arguments resume = {"--config", stored / "resolved_config.textproto", absl::StrCat("--max_steps=", kLastRecordedStep),
                      "data.url=" + data.data().string()};
  if (Contents(stored / "resolved_config.textproto").find("image_embeddings_url") != std::string::npos)
    resume.push_back("data.image_embeddings_url=" + data.embeddings().string());
  ASSERT_THAT(Train("run", resume + Encoders()), Ends(0, "Resuming"));
  for (const char* name : {"loss", "grad_norm"}) {
    const std::map<int, double> values = Metric(root / "run", name);
    ASSERT_EQ(values.size(), kLastRecordedStep - kStoredStep);
    for (const auto& [step, value] : values) EXPECT_NEAR(value, Metric(stored, name).at(step), 1e-4 * value) << name;
  }
  EXPECT_NEAR(Metric(root / "run", "val_loss").at(4), Metric(stored, "val_loss").at(4),
              1e-4 * Metric(stored, "val_loss").at(4));
}

// A family that is newer than the release has no stored run, so this is not kFamilies.
INSTANTIATE_TEST_SUITE_P(Each, StoredRun,
                         testing::Values("decoder", "upsampler", "latent", "prior", "clip", "vae", "dalle", "imagen",
                                         "elucidated"),
                         [](const auto& info) { return info.param; });

}  // namespace
}  // namespace dalle2
