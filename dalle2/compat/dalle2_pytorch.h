// What the files of DALLE2-pytorch's decoders and priors have in common, over its versions.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "dalle2/compat/json_section.h"
#include "dalle2/compat/python_weights.h"
#include "dalle2/compat/version.h"

namespace dalle2 {

inline constexpr Version kOldestDalle2Pytorch = {0, 15, 4};
inline constexpr Version kNewestDalle2Pytorch = {1, 15, 6};
inline constexpr Version kLaionDalle2Pytorch = {1, 1, 0};  // It wrote LAION's default decoder.
inline constexpr Version kPredictV = {1, 11, 0};           // The first that can predict v.

// A note for a model of 1.11.0 that predicts v.
inline constexpr std::string_view kWrongV =
    "DALLE2-pytorch 1.11.0 trained v with a wrong sign. Its samples are the same here, and training uses the right v.";

// Before 0.16.0 a layer norm's gain was `gamma`, beside a buffer of zeros, `beta`. A feature map's norm always had `g`.
// This changes `names` to match. `shapes` are our parameters'.
void NameOldNorms(const Version& version, const Shapes& shapes, PythonNames& names);

// The training config that the file holds, if that has the section `model`, and else null. Its trackers are left out,
// since they are the accounts of whoever trained it.
absl::StatusOr<Json> StoredTrainingConfig(const TorchFile& file, const std::string& model,
                                          std::vector<std::string>& notes);

// Python's U-Net and its config classes take any key, and ignore those that they do not know. If `version` is before
// `since`, this clears the config's `key`, and notes it if that changes its value.
void ClearIfNewer(const Version& version, const Version& since, std::string_view key, Config& config,
                  std::vector<std::string>& notes);

}  // namespace dalle2
