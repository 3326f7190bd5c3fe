// The scores that an evaluate section turns on, and the networks that they need.
#pragma once

#include <functional>
#include <map>
#include <set>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "dalle2/base/torch.h"
#include "dalle2/config/watching.pb.h"

namespace dalle2 {

// Their names, each with whether higher is better.
std::map<std::string, bool> ConfiguredScores(const EvaluateConfig& config);

// The layers of Inception that they read.
std::set<int> InceptionLayers(const EvaluateConfig& config);

// The rules of the section that the schema cannot state.
absl::Status CheckEvaluateConfig(const EvaluateConfig& config, int64_t image_size);

// Each function takes RGB images in [0, 1] on the device. It is empty if no score needs it.
struct FeatureExtractor {
  // Features: "dinov2", and each of InceptionLayers under its number.
  std::function<TensorMap(const at::Tensor& pictures)> describe;
  uint64_t fingerprint = 0;  // Of that function.
  std::function<at::Tensor(const at::Tensor& real, const at::Tensor& drawn)> lpips;
  std::function<at::Tensor(const at::Tensor& drawn, const std::vector<std::string>& captions)> cosine;
};

// What the extractor found, with a row for each image.
struct Findings {
  TensorMap real;
  TensorMap drawn;
  at::Tensor lpips;
  at::Tensor cosines;
};

// A score that there are too few images for is NaN. Adds to `warnings` where there are too few to trust it.
std::vector<std::pair<std::string, double>> Summarize(const EvaluateConfig& config, const Findings& findings,
                                                      std::vector<std::string>& warnings);

}  // namespace dalle2
