#include "dalle2/model/clip/clip.h"

#include <cmath>

#include "dalle2/data/batch.h"
#include "dalle2/model/clip/towers.h"

namespace dalle2 {
namespace {

class Temperature : public Module {
 public:
  Temperature() : log_scale_(AddParameter("logit_scale", {}, Init::Constant(std::log(1 / 0.07)))) {}
  at::Tensor Forward(int64_t samples) const { return log_scale_->exp().clamp_max(100).expand({samples, 1}); }

 private:
  const at::Tensor* log_scale_;
};

}  // namespace

Network BuildClip(const ClipConfig& resolved, int64_t image_size) {
  Network network;
  const auto temperature = std::make_shared<Temperature>();
  const auto forward = [temperature](const Tensors& in, const Rng&) {
    return Tensors{temperature->Forward(in[0].size(0))};
  };
  network.Add({"temperature", {"tokens"}, {"logit_scale"}, forward, temperature->Parameters(), temperature});
  AddImageTower(resolved, image_size, network);
  AddTextTower(resolved, /*with_encodings=*/false, network);
  return network;
}

Objective::Example ContrastiveObjective::Prepare(const TensorMap& batch, const Rng& /*rng*/, int64_t /*step*/,
                                                 const InferFn& /*infer*/) const {
  return {.inputs = {{"image", batch.at(keys::kImage)}, {"tokens", batch.at(keys::kTokens)}}};
}

at::Tensor ContrastiveObjective::Loss(const TensorMap& outputs, const TensorMap& /*targets*/) const {
  const auto one_way = [&](const char* own, const char* all) {
    const at::Tensor logits = at::matmul(outputs.at(own) * outputs.at("logit_scale"), outputs.at(all).t());
    return at::cross_entropy_loss(logits, outputs.at("all/index"), {}, at::Reduction::None);
  };
  return (one_way("image_embed", "all/text_embed") + one_way("text_embed", "all/image_embed")) / 2;
}

}  // namespace dalle2
