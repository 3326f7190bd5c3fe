// Against what tools/peer/record_metrics.py recorded.

#include "dalle2/compat/lpips_files.h"
#include "dalle2/config/fields.h"
#include "dalle2/metrics/dinov2.h"
#include "dalle2/metrics/feature_extractor.h"
#include "dalle2/metrics/inception.h"
#include "dalle2/metrics/lpips.h"
#include "dalle2/metrics/statistics.h"
#include "dalle2/nn/frozen.h"
#include "dalle2/testing/recording.h"
#include "dalle2/testing/status.h"

namespace dalle2 {
namespace {

at::Tensor Recorded(const std::string& name) {
  EvaluateConfig unused;
  return LoadRecording("dalle2/metrics/testdata/metrics.safetensors", unused).tensors.at(name);
}

at::Tensor Pictures(const std::string& name, int64_t side) {
  return ((Pattern(name, {2, 3, side, side}) + 1) * 127.5).round() / 255;
}

TEST(MetricsTest, StatisticsMatchTorchmetricsWithFewerRowsThanColumnsToo) {
  for (const int rows : {12, 50}) {
    const at::Tensor real = Pattern("real", {rows, 20});
    const at::Tensor drawn = Pattern("drawn", {rows, 20}) * 2 + 0.2;
    const auto matches = [&](const char* name, at::ArrayRef<double> values) {
      return Close(at::tensor(values).to(at::kFloat), Recorded(absl::StrCat(name, "_", rows)).flatten(), 1e-5);
    };
    EXPECT_TRUE(matches("fid", {FrechetDistance(real, drawn)}));
    EvaluateConfig::Kid kid;
    EXPECT_TRUE(matches("kid", {KernelDistance(real, drawn, kid).mean}));
    ASSERT_OK(ParseText("degree: 2 gamma: 0.3 coef: 2", "", kid));
    EXPECT_TRUE(matches("kid_2", {KernelDistance(real, drawn, kid).mean}));
    const Estimate score = InceptionScore(drawn, 4);
    EXPECT_TRUE(matches("inception_score", {score.mean, score.deviation}));
  }
}

TEST(MetricsTest, KidOfSubsetsAveragesToThatOfAll) {
  const at::Tensor real = Pattern("real", {200, 8});
  const at::Tensor drawn = Pattern("drawn", {150, 8}).slice(0, 0, 150) + 0.5;
  EvaluateConfig::Kid kid;
  kid.set_subset_size(40);
  kid.set_subsets(400);
  const Estimate subsets = KernelDistance(real, drawn, kid);
  const auto kernel = [](const at::Tensor& a, const at::Tensor& b) { return (a.mm(b.t()) / 8 + 1).pow(3); };
  const at::Tensor all = kernel(real, real).triu(1).sum() / (100 * 199) +
                         kernel(drawn, drawn).triu(1).sum() / (75 * 149) - 2 * kernel(real, drawn).mean();
  EXPECT_GT(subsets.deviation, 0);
  EXPECT_NEAR(subsets.mean, all.item<double>(), 4 * subsets.deviation / 20);
}

TEST(MetricsTest, InceptionMatchesTorchFidelity) {
  Inception network;
  BindReluWeights(network.Parameters());
  const std::map<int, at::Tensor> features = network.Features(Pictures("a", 35), {64, 192, 768, 2048, 1008});
  ASSERT_EQ(features.size(), 5);
  for (const auto& [layer, values] : features) {
    const at::Tensor expected = Recorded(absl::StrCat("inception_", layer));
    EXPECT_TRUE(Close(values, expected, 1e-5)) << layer;
    EXPECT_FALSE(Close(values.flip(0), expected, 1e-3)) << "the pictures must matter";
  }
}

TEST(MetricsTest, LpipsMatchesTorchmetrics) {
  for (const auto net : {EvaluateConfig::Lpips::alex, EvaluateConfig::Lpips::vgg, EvaluateConfig::Lpips::squeeze}) {
    Lpips network(net);
    TensorMap weights = LpipsChannelWeights(net);
    weights.merge(BindReluWeights(network.Parameters()));
    ASSERT_OK(BindWeights(network.Parameters(), weights, ""));
    EXPECT_TRUE(Close(network.Distance(Pictures("a", 36), Pictures("b", 36)),
                      Recorded("lpips_" + EvaluateConfig::Lpips::Net_Name(net)), 1e-4))
        << net;
    const auto at_side = [&](int64_t side) { return network.Distance(Pictures("a", side), Pictures("b", side)); };
    EXPECT_NO_THROW(at_side(Lpips::LeastSide(net)));
    EXPECT_THROW(at_side(Lpips::LeastSide(net) - 1), c10::Error);
  }
}

TEST(MetricsTest, Dinov2MatchesTransformers) {
  Dinov2 network({8, 2, 2, 32, 14, 70, 1e-6});
  BindReluWeights(network.Parameters());
  EXPECT_TRUE(Close(network.Features(Pictures("a", 224)), Recorded("dinov2"), 1e-4));
}

TEST(MetricsTest, TooFewPicturesAreWarnedOf) {
  EvaluateConfig config;
  config.mutable_fd_dinov2();
  for (const auto& [rows, warning] : {std::pair{1, "only 1 images"}, {4, "wants at least 5"}, {5, ""}}) {
    std::vector<std::string> warnings;
    const auto scores = Summarize(
        config, {.real = {{"dinov2", Pattern("a", {9, 4})}}, .drawn = {{"dinov2", Pattern("b", {rows, 4})}}}, warnings);
    EXPECT_EQ(std::isnan(scores.at(0).second), rows == 1);
    EXPECT_EQ(warnings.empty(), rows == 5);
    EXPECT_THAT(warnings, testing::Each(testing::HasSubstr(warning)));
  }
}

}  // namespace
}  // namespace dalle2
