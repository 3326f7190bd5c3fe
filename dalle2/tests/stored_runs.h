// What stored_runs_test and record_stored_runs share. testdata/release/FAMILY is a run that a release stopped after two
// steps, with what that release then sampled from it and the losses of its next steps. Every later build must match
// them.
#pragma once

#include "dalle2/tests/runs.h"

namespace dalle2 {

inline constexpr int kStoredStep = 2;
inline constexpr int kLastRecordedStep = 5;

class StoredRun : public RunTest, public testing::WithParamInterface<const char*> {
 protected:
  StoredRun() : RunTest(GetParam()) {}

  // Where the frozen encoders are now. The tests make the same ones each time, in new folders.
  static Arguments Encoders() {
    Arguments overrides = AsFamily(GetParam());
    std::erase_if(overrides, [](const std::string& text) { return !text.starts_with("encoder."); });
    return overrides;
  }

  // For `sample`. They are empty for a family that samples nothing.
  Arguments SampleInputs() const {
    const std::string family = GetParam();
    if (family == "clip" || family == "vae") return {};
    if (family == "decoder" || family == "latent") return {"--image_embeds", data.npy(0)};
    Arguments inputs = {"--prompt=a red circle", "--count=2"};
    if (family != "upsampler" && family != "elucidated") return inputs;
    const int64_t size = family == "upsampler" ? 4 : 8;
    const at::Tensor small = at::linspace(0, 1, 3 * size * size).view({1, 3, size, size});
    return inputs + Arguments{"--upsample", SaveNpy(root / "small.npy", small)};
  }
};

}  // namespace dalle2
