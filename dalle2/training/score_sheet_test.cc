#include "dalle2/training/score_sheet.h"

#include "gtest/gtest.h"

namespace dalle2 {
namespace {

TEST(ScoreSheetTest, ConvolutionsDoNotUseTf32AndTrainingGetsItBack) {
  at::globalContext().setAllowTF32CuDNN(true);
  std::vector<bool> allowed;
  FeatureExtractor extractor;
  extractor.describe = [&](const at::Tensor& pictures) {
    allowed.push_back(at::globalContext().allowTF32CuDNN(at::Float32Op::CONV));
    return TensorMap{{"features", pictures.flatten(1)}};
  };
  const std::unique_ptr<Communicator> group = GroupOfOne();
  ScoreSheet(EvaluateConfig(), extractor, *group, at::kCPU, "").AddGenerated(at::zeros({1, 3, 2, 2}), 1);
  EXPECT_EQ(allowed, std::vector{false});
  EXPECT_TRUE(at::globalContext().allowTF32CuDNN(at::Float32Op::CONV));
}

}  // namespace
}  // namespace dalle2
