// Records the runs of stored_runs_test with a release's own `train` and `sample`, which are in the folder RELEASE.
// Record only families that have no stored run yet: those that are stored must never change.
//
// The configs keep the data's path, so give a TEST_TMPDIR that says nothing of your machine:
//
//   RELEASE=DIR INTO=$PWD/dalle2/tests/testdata/release tools/bazel run --run_under='env TEST_TMPDIR=/tmp'
//       //dalle2/tests:record_stored_runs -- --gtest_filter='*/NAME'

#include "dalle2/testing/files.h"
#include "dalle2/tests/stored_runs.h"

namespace dalle2 {
namespace {

// Overrides that keep the stored files small.
Arguments Smaller(const std::string& family) {
  // CLIP has a row for each of 49,408 tokens.
  if (family == "clip") return {"clip.text.width=3", "ema.enabled=false"};
  if (family == "decoder") return {"decoder.unet.dim_mults=1,1"};
  if (family == "upsampler" || family == "latent") return {"decoder.unet.dim_mults=1", "ema.enabled=false"};
  if (family == "imagen" || family == "elucidated") return {"imagen.unet.dim_mults=1,1", "ema.enabled=false"};
  return {};
}

TEST_P(StoredRun, IsRecorded) {
  const Path release = Lookup(CurrentEnvironment(), "RELEASE");
  const Path into = Lookup(CurrentEnvironment(), "INTO");
  ASSERT_FALSE(release.empty() || into.empty()) << "Set RELEASE and INTO.";
  const Path stored = into / GetParam();
  ASSERT_FALSE(Exists(stored));
  Arguments train = {release / "train", "--config", root / "tiny.textproto", "--output_dir", root / "run"};
  train = train + Smaller(GetParam());

  ASSERT_THAT(Process(train + Arguments{absl::StrCat("--max_steps=", kStoredStep)}).Wait(), Ends(0, "Saved"));
  const Path checkpoint = absl::StrCat("checkpoints/step_", kStoredStep);
  for (const Path& name :
       {checkpoint / "manifest.textproto", checkpoint / "part-00000.safetensors", Path("resolved_config.textproto")})
    Put(stored / name, Contents(root / "run" / name));
  if (const Arguments inputs = SampleInputs(); !inputs.empty()) {
    const Arguments sample = {release / "sample", "--checkpoint", root / "run", "--out", stored / "samples.npy"};
    ASSERT_THAT(Process(sample + inputs).Wait(), Ends(0, "Wrote"));
  }
  ASSERT_THAT(Process(train + Arguments{absl::StrCat("--max_steps=", kLastRecordedStep)}).Wait(), Ends(0, "Resuming"));
  Put(stored / "metrics.jsonl", Contents(root / "run/metrics.jsonl"));
}

INSTANTIATE_TEST_SUITE_P(Each, StoredRun, testing::ValuesIn(kFamilies), [](const auto& info) { return info.param; });

}  // namespace
}  // namespace dalle2
