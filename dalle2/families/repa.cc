#include "dalle2/families/repa.h"

#include "dalle2/base/status.h"

namespace dalle2 {

void AddRepa(const RepaConfig& repa, const HiddenLayer& hidden, Task& task) {
  task.network = WithRepaHead(task.network, repa, hidden);
  task.objective = WithRepaLoss(task.objective, repa, hidden);
  task.generate = [generate = task.generate](const TensorMap& batch, const Rng& rng, const InferFn& infer) {
    return generate(batch, rng, SkippingRepaHead(infer));
  };
}

absl::Status AddRepaToUnet(std::string_view section, const RepaConfig& repa, int64_t width, bool trains_on_crops,
                           Task& task) {
  if (repa.has_layer())
    return BadInput(section, ".repa.layer is for a transformer. A U-Net is aligned at its middle, so leave it out.");
  if (trains_on_crops) {
    return BadInput(section, ".repa aligns whole images, and does not go with ", section,
                    ".upsampler.crop_size. Leave one out.");
  }
  AddRepa(repa, {.name = "mid_block2", .width = width}, task);
  return absl::OkStatus();
}

Config WithoutRepa(Config config) {
  const google::protobuf::Reflection& reflection = *Config::GetReflection();
  const auto* section = reflection.GetOneofFieldDescriptor(config, Config::descriptor()->FindOneofByName("model"));
  if (section == nullptr) return config;
  google::protobuf::Message& model = *reflection.MutableMessage(&config, section);
  if (const auto* repa = model.GetDescriptor()->FindFieldByName("repa"))
    model.GetReflection()->ClearField(&model, repa);
  if (config.has_encoder()) config.mutable_encoder()->clear_dinov2();
  return config;
}

}  // namespace dalle2
