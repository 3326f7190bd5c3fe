// A tiny run, and ways to look at what it left.
#pragma once

#include <map>
#include <string>

#include "dalle2/base/torch.h"
#include "dalle2/io/file.h"
#include "dalle2/testing/forked.h"
#include "dalle2/testing/process.h"
#include "dalle2/testing/shard_set.h"
#include "gmock/gmock.h"

namespace dalle2 {

// A decoder with augmentation, self-conditioning, a learned variance, warm-up and an EMA that starts at once, so that
// every kind of state is in play. It logs each of its 12 steps of 6 samples.
std::string TinyConfig(const ShardSet& data);

// Overrides that turn that config into one of a family below.
Arguments AsFamily(const std::string& family);
inline constexpr std::array kFamilies = {"decoder", "upsampler", "latent", "prior",      "clip",
                                         "vae",     "dalle",     "imagen", "elucidated", "dit"};

// The trainer is the same for all families. So a U-Net and a transformer with shared layers run under every layout, and
// the other families mostly under a few.
inline bool GetsEveryLayout(std::string_view family) { return family == "decoder" || family == "dalle"; }

// The folder of an OpenCLIP model with embeddings and text encodings of length 8. Each `variant` has other weights.
Path TinyClip(const std::string& variant = "");

// The same for a T5, and for a run with a VAE that has 9 tokens of length 4, one for each 2 pixels.
Path TinyT5(const std::string& variant = "");
Path TinyVae(const std::string& variant = "");
// A tokenizer.json with a token for each letter and digit.
Path TinyTokenizer();

Finished Execute(const std::string& name, const Arguments& arguments, const Environment& variables = {});

// Step to value, from metrics.jsonl. It fails the test if a step occurs twice.
std::map<int, double> Metric(const Path& run, const std::string& name = "loss");

// All tensors of a checkpoint, or of a run's newest one.
TensorMap SavedState(const Path& run);

at::Tensor LoadNpy(const Path& path);
// Returns the path.
std::string SaveNpy(const Path& path, const at::Tensor& tensor);

// Copies a run without its checkpoints after `step`, so that the copy resumes from there.
void CopyRun(const Path& run, const Path& copy, int step);

testing::AssertionResult SameBits(const TensorMap& actual, const TensorMap& expected);

// Matches a Finished whose output holds `text`.
MATCHER_P2(Ends, status, text, "") {  // NOLINT(readability-identifier-naming)
  *result_listener << "status " << arg.status << " and output:\n" << arg.output;
  return arg.status == status && arg.output.find(text) != std::string::npos;
}

// For tests of the commands: 21 samples in three shards, and a config file for them.
class RunTest : public testing::Test {
 protected:
  explicit RunTest(const std::string& family = "decoder");

  Arguments TrainCommand(const std::string& run, const Arguments& more = {}) const;
  Finished Train(const std::string& run, const Arguments& more = {}) const;

  const ShardSet data{3, 7};
  const Path root;
};

}  // namespace dalle2
