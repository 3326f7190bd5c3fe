// Compares with tensors that tools/peer recorded from the Python originals. tools/peer/recording.py is the other half.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "dalle2/base/torch.h"
#include "dalle2/nn/network.h"
#include "google/protobuf/message.h"
#include "gtest/gtest.h"

namespace dalle2 {

struct Recording {
  TensorMap tensors;
  std::map<std::string, std::string, std::less<>> metadata;
  std::vector<std::string> parameters;  // Those that had a gradient, sorted.
};

// Also parses the recorded config into `config`.
Recording LoadRecording(const std::string& path, google::protobuf::Message& config);

// Uniform in [-1, 1), and a function of the name alone.
at::Tensor Pattern(std::string_view name, at::IntArrayRef shape);

// The non-zero weight that the recorder gave to this parameter.
at::Tensor PatternWeight(const std::string& name, at::IntArrayRef shape);
void BindPatternWeights(const std::vector<NamedParameter>& parameters);

// The same for a deep network of ReLUs and batch norms, at a scale that keeps its input alive.
TensorMap BindReluWeights(const std::vector<NamedParameter>& parameters);

// Runs `network` without gradients.
InferFn InferWith(const Network& network);

// What the recorders give a sampler for noise: the pattern PURPOSE.N at its Nth draw for that purpose.
std::function<at::Tensor(std::string_view purpose, int64_t index)> PatternNoise(const std::vector<int64_t>& shape);

// Whether no element is further off than `tolerance` times the largest expected magnitude, or times `floor`.
testing::AssertionResult Close(const at::Tensor& actual, const at::Tensor& expected, double tolerance,
                               double floor = 0);

// Expects exactly the recorded parameters, each with the recorded gradient.
void ExpectRecordedGradients(std::vector<NamedParameter> parameters, const Recording& recording, double tolerance);

}  // namespace dalle2
