#include "dalle2/model/t5/t5.h"

#include "dalle2/config/config.pb.h"
#include "dalle2/config/fields.h"
#include "dalle2/testing/recording.h"
#include "dalle2/testing/status.h"

namespace dalle2 {
namespace {

TEST(T5Test, EncodingsMatchTransformers) {
  for (const std::string name : {"original", "v1_1"}) {
    Config unused;
    Recording recording = LoadRecording("dalle2/model/t5/testdata/" + name + ".safetensors", unused);
    const Network network = BuildT5({50, 8, 2, 3, 10, 2, 32, 128, 1e-6, name == "v1_1"});
    BindPatternWeights(network.Parameters());
    const TensorMap out = network.Run({{"tokens", recording.tensors["tokens"].to(at::kLong)}}, Rng(0));
    EXPECT_TRUE(Close(out.at("text_encodings"), recording.tensors["encodings"], 1e-4)) << name;
  }
}

}  // namespace
}  // namespace dalle2
