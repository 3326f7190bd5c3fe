#include "dalle2/tests/tiny_encoders.h"

#include "dalle2/checkpoint/checkpoint.h"
#include "dalle2/families/vae/diffusers_vae.h"
#include "dalle2/metrics/dinov2.h"
#include "dalle2/testing/files.h"
#include "dalle2/testing/recording.h"

namespace dalle2 {

Path TinyAutoencoderKl(const std::string& config, const std::string& variant) {
  Path folder = NewFolder();
  Put(folder / "config.json", Contents(Path("dalle2/tests/testdata/latents") / config / "config.json"));
  AutoencoderKl vae(ReadAutoencoderKlConfig(folder).value());
  TensorMap weights;
  for (const auto& [name, parameter] : vae.Parameters())
    weights[name] = PatternWeight(variant + name, parameter->shape);
  CHECK_EQ(WriteSafetensors(folder / kDiffusersVaeWeights[0], weights), absl::OkStatus());
  return folder;
}

Path TinyPatchDinov2() {
  Path folder = NewFolder();
  Put(folder / "config.json",
      R"({"model_type": "dinov2", "hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 70})");
  Dinov2 network({8, 2, 2, 32, 14, 70, 1e-6});
  CHECK_EQ(WriteSafetensors(folder / "model.safetensors", BindReluWeights(network.Parameters())), absl::OkStatus());
  return folder;
}

}  // namespace dalle2
