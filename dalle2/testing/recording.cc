#include "dalle2/testing/recording.h"

#include <cmath>
#include <iostream>

#include "absl/strings/str_split.h"
#include "dalle2/base/hash.h"
#include "dalle2/config/fields.h"
#include "dalle2/io/formats/safetensors.h"
#include "dalle2/kernels/matmul.h"

namespace dalle2 {
namespace {

at::Tensor Digest(const std::string& name, const at::Tensor& gradient, int64_t elements) {
  const at::Tensor flat = gradient.flatten().to(at::kDouble);
  const at::Tensor projection = flat.dot(Pattern(name + ".projection", flat.sizes()).to(at::kDouble));
  const at::Tensor index = at::floor_divide(at::arange(elements, at::kLong) * flat.numel(), elements);
  return at::cat({at::stack({flat.norm(), projection}) / std::sqrt(flat.numel()), flat.index_select(0, index)});
}

}  // namespace

Recording LoadRecording(const std::string& path, google::protobuf::Message& config) {
  // The tests that compare with a recording use the same kernels as the commands.
  ReplaceMklMatmul();
  SafetensorsFile file = OpenSafetensors(path).value();
  CHECK_EQ(ParseText(file.metadata.at("config"), path, config), absl::OkStatus());
  Recording recording = {.metadata = file.metadata,
                         .parameters = absl::StrSplit(file.metadata["parameters"], ' ', absl::SkipEmpty())};
  for (const auto& [key, entry] : file.entries) {
    const at::Tensor tensor = recording.tensors[key] = at::empty(entry.shape);
    CHECK_EQ(file.file.ReadAt(entry.offset, entry.bytes, tensor.data_ptr()), absl::OkStatus());
  }
  return recording;
}

at::Tensor Pattern(std::string_view name, at::IntArrayRef shape) {
  uint64_t key = 0;
  for (const char c : name) key = Mix(key ^ static_cast<uint8_t>(c));
  at::Tensor values = at::empty(shape);
  auto* data = values.data_ptr<float>();
  for (int64_t i = 0, size = values.numel(); i < size; ++i)
    data[i] = static_cast<float>(Mix(key + i) >> 40) / (1 << 23) - 1;
  return values;
}

at::Tensor PatternWeight(const std::string& name, at::IntArrayRef shape) {
  const at::Tensor values = Pattern(name, shape) * (name.starts_with("to_out.") ? 0.1 : 1);
  if (name.ends_with("weight") && shape.size() > 1) return values * std::sqrt(3.0 / values[0].numel());
  return values * 0.3 + (name.ends_with("weight") || name.ends_with(".g") || name == "to_out.bias" ? 1 : 0);
}

void BindPatternWeights(const std::vector<NamedParameter>& parameters) {
  for (const auto& [name, parameter] : parameters)
    parameter->value = PatternWeight(name, parameter->shape).requires_grad_();
}

TensorMap BindReluWeights(const std::vector<NamedParameter>& parameters) {
  TensorMap weights;
  for (const auto& [name, parameter] : parameters) {
    const at::Tensor usual = PatternWeight(name, parameter->shape);
    weights[name] = parameter->value = usual.dim() > 1 ? usual * 1.4 : usual + (name.ends_with("running_var") ? 1 : 0);
  }
  return weights;
}

InferFn InferWith(const Network& network) {
  return [&network](const TensorMap& inputs) {
    const at::NoGradGuard no_grad;
    return network.Run(inputs, Rng(0));
  };
}

std::function<at::Tensor(std::string_view, int64_t)> PatternNoise(const std::vector<int64_t>& shape) {
  return [shape, counts = std::map<std::string, int>()](std::string_view purpose, int64_t /*index*/) mutable {
    return Pattern(absl::StrCat(purpose, ".", counts[std::string(purpose)]++), shape) * 2;
  };
}

testing::AssertionResult Close(const at::Tensor& actual, const at::Tensor& expected, double tolerance, double floor) {
  if (actual.sizes() != expected.sizes()) {
    return testing::AssertionFailure() << "the shape is " << actual.sizes() << ", not " << expected.sizes();
  }
  const auto error = (actual.cpu() - expected.cpu()).abs().max().item<double>();
  const double scale = std::max(expected.abs().max().item<double>(), floor);
  const double allowed = tolerance * scale;
  if (!(error <= allowed)) return testing::AssertionFailure() << "off by " << error << " at a scale of " << scale;
  // Another processor rounds otherwise, and may fail it.
  if (error > allowed / 3) std::cout << "Narrow pass: " << error / allowed << " of the tolerance\n";
  return testing::AssertionSuccess();
}

void ExpectRecordedGradients(std::vector<NamedParameter> parameters, const Recording& recording, double tolerance) {
  std::ranges::sort(parameters, {}, &NamedParameter::name);
  std::vector<std::string> names;
  std::ranges::transform(parameters, std::back_inserter(names), &NamedParameter::name);
  ASSERT_EQ(names, recording.parameters);
  const at::Tensor& digests = recording.tensors.at("gradients");
  // A gradient that is zero on paper, like that of a bias before a norm, is rounding noise on both sides.
  constexpr double kNoiseFloor = 1e-3;
  for (size_t i = 0; i < names.size(); ++i) {
    const at::Tensor& gradient = parameters[i].parameter->value.grad();
    ASSERT_TRUE(gradient.defined()) << names[i];
    EXPECT_TRUE(Close(Digest(names[i], gradient, digests.size(1) - 2), digests[i], tolerance, kNoiseFloor)) << names[i];
  }
}

}  // namespace dalle2
