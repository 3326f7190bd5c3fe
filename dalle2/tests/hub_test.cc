// The real T5s against what `transformers` made of the same captions. It downloads them, so ci/round_trip runs it.

#include "dalle2/config/fields.h"
#include "dalle2/data/batch.h"
#include "dalle2/encoders/frozen_t5.h"
#include "dalle2/testing/recording.h"
#include "dalle2/testing/status.h"
#include "dalle2/training/stepper.h"
#include "nlohmann/json.hpp"

namespace dalle2 {
namespace {

TEST(HubTest, TheRealT5sMatchTransformers) {
  for (const std::string name : {"google-t5/t5-small", "google/flan-t5-small"}) {
    EncoderConfig encoder;
    Recording recording =
        LoadRecording("dalle2/tests/testdata/hub" + name.substr(name.find('/')) + ".safetensors", encoder);
    encoder.set_t5(name);
    ASSERT_OK_AND_ASSIGN(const auto t5, FrozenT5::Load(encoder));
    ASSERT_OK_AND_ASSIGN(const SampleSpec spec, t5->WithOwnInputs({}));
    const at::Tensor tokens = at::empty(recording.tensors["tokens"].sizes(), at::kLong);
    for (int i = 0; const std::string caption : nlohmann::json::parse(recording.metadata["captions"]))
      spec.tokenizer->Encode(caption, {tokens[i++].data_ptr<int64_t>(), static_cast<size_t>(tokens.size(1))});
    EXPECT_TRUE(at::equal(tokens, recording.tensors["tokens"].to(at::kLong))) << name << tokens;
    for (const at::ScalarType precision : {at::kFloat, at::kHalf}) {
      const at::Tensor encodings =
          t5->Encode(ToModelInput({{"tokens", tokens}}, at::kCPU), {.precision = precision}).at("text_encodings");
      EXPECT_TRUE(Close(encodings.slice(2, 0, std::nullopt, 16), recording.tensors["encodings"], 1e-4)) << name;
    }
  }
}

}  // namespace
}  // namespace dalle2
