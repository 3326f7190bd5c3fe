// Checkpoints of older versions of DALLE-pytorch. tools/peer/record_old_dalle_files.py wrote them.

#include "dalle2/checkpoint/checkpoint.h"
#include "dalle2/checkpoint/history.h"
#include "dalle2/compat/weights_file.h"
#include "dalle2/families/make_task.h"
#include "dalle2/testing/files.h"
#include "dalle2/testing/recording.h"
#include "dalle2/testing/status.h"
#include "dalle2/tests/runs.h"

namespace dalle2 {
namespace {

using ::testing::AllOf;

Path Recorded(const std::string& name) { return Path("dalle2/tests/testdata/old_dalle") / name; }

at::Tensor Expected(const std::string& name) { return ReadWeightsFile(Recorded("expected.safetensors"))->at(name); }

Finished Import(const std::string& version, const Path& run, const Arguments& more = {}) {
  return Execute("convert", Arguments{"import", "--from", Recorded(version + ".pt"), "--out", run,
                                      "encoder.tokenizer=dalle2/text/testdata/words.json"} +
                                more);
}

void ExpectItsLossAndImage(const std::string& version, const Path& run) {
  const Config config = CheckpointReader::Open(FindCheckpoint(run / "dalle").value())->manifest().config();
  ASSERT_OK_AND_ASSIGN(const Task task, MakeTask(config, at::kCPU));
  const TensorMap state = SavedState(run / "dalle");
  for (const auto& [name, parameter] : task.network.Parameters()) parameter->value = state.at("weights/" + name);
  const TensorMap batch = {{"tokens", Expected("text").to(at::kLong)},
                           {"image_tokens", at::arange(16).view({1, 16}) % 9}};
  const Objective::Example example = task.objective->Prepare(batch, Rng(0).ForSamples(0, 1), 1, nullptr);
  const at::Tensor loss = task.objective->Loss(task.network.Run(example.inputs, Rng(0)), example.targets).mean();
  EXPECT_TRUE(Close(loss, Expected(version + ".loss"), 1e-5));

  ASSERT_THAT(
      Execute("sample", {"--checkpoint", run, "--prompt=a large red circle", "--top_k=1", "--out", run / "out.npy"}),
      Ends(0, "Wrote"));
  EXPECT_TRUE(Close(LoadNpy(run / "out.npy"), Expected(version + ".image"), 1e-4));
}

TEST(OldDalleTest, TheOldestVersionMustBeNamedAndComputesAsItDid) {
  const Path run = NewFolder() / "run";
  EXPECT_THAT(Import("0.9.1", run), AllOf(Ends(2, "0.9.0 to 0.9.6"), Ends(2, "likely --saved_by=0.9.6")));
  EXPECT_THAT(Import("0.9.1", run, {"--saved_by=0.9.0"}), Ends(2, "end-of-text token"));
  ASSERT_THAT(Import("0.9.1", run, {"--saved_by=0.9.1"}), Ends(0, "Imported"));
  ExpectItsLossAndImage("0.9.1", run);
}

TEST(OldDalleTest, AStableReversibleModelIsKnownByItsKeys) {
  const Path run = NewFolder() / "run";
  ASSERT_THAT(Import("0.12.1", run), AllOf(Ends(0, "0.12.1 to 0.12.4"), Ends(0, "other gradients")));
  ExpectItsLossAndImage("0.12.1", run);
}

TEST(OldDalleTest, AShiftedRotaryModelComesWithAdam) {
  const Path run = NewFolder() / "run";
  EXPECT_THAT(Import("1.0.3", run, {"dalle.shift_tokens=false"}), Ends(2, "the config's network does not"));
  ASSERT_THAT(Import("1.0.3", run), AllOf(Ends(0, "1.0.3 to 1.2.2"), Ends(0, "Imported step 1")));
  ExpectItsLossAndImage("1.0.3", run);
  EXPECT_TRUE(
      at::equal(SavedState(run / "dalle").at("adam_m/transformer.layers.layers.0.0.fn.fn.fn.fn.fn.to_qkv.weight"),
                Expected("moment")));
}

TEST(OldDalleTest, OtherMathematicsIsRefusedWithAdviceThatWorks) {
  const Path root = NewFolder();
  EXPECT_THAT(Import("0.8.3", root / "run"), AllOf(Ends(2, "0.8.3 or older"), Ends(2, "padding")));
  for (const auto& [version, reason, advice] :
       {std::tuple{"1.0.2", "rotary_emb", "--saved_by=1.0.3"}, {"1.4.2", "conv_like", "--saved_by=1.5.0"}}) {
    EXPECT_THAT(Import(version, root / version), AllOf(Ends(2, reason), Ends(2, advice)));
    EXPECT_THAT(Import(version, root / version, {advice}), Ends(0, "as --saved_by says"));
  }
  EXPECT_THAT(Import("1.4.2", root / "run", {"--saved_by=1.7.0"}), Ends(2, "only releases up to 1.6.6"));
  EXPECT_THAT(Execute("convert", {"import", "--from=dalle2/tests/testdata/dalle/vae.pt", "--out", root / "run",
                                  "--saved_by=0.2.4"}),
              Ends(2, "before 0.2.5"));
}

}  // namespace
}  // namespace dalle2
