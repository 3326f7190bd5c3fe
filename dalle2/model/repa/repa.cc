#include "dalle2/model/repa/repa.h"

#include "dalle2/data/batch.h"
#include "dalle2/nn/layers.h"

namespace dalle2 {
namespace {

constexpr const char* kBlock = "repa";
constexpr const char* kLoss = "repa_loss";

at::Tensor Resized(const at::Tensor& features, at::IntArrayRef grid) {
  if (features.sizes().slice(2) == grid) return features;
  return at::_upsample_bilinear2d_aa(features, grid, /*align_corners=*/false);
}

// The projector of the paper's code: an nn.Sequential of three linear layers with SiLU between them.
class Head : public Module {
 public:
  Head(int64_t width, const RepaConfig& config)
      : first_(Add<Linear>("0", width, config.hidden_dim())),
        second_(Add<Linear>("2", config.hidden_dim(), config.hidden_dim())),
        last_(Add<Linear>("4", config.hidden_dim(), config.feature_dim())) {}

  // [batch]: one minus the mean cosine. With empty features it is 0, and the layers do not run.
  at::Tensor Loss(const at::Tensor& hidden, const at::Tensor& features) const {
    if (features.numel() == 0) return at::zeros({hidden.size(0)}, hidden.options().dtype(at::kFloat));
    const bool is_map = hidden.dim() == 4;
    const at::Tensor target = ToTokens(is_map ? Resized(features, hidden.sizes().slice(2)) : features);
    const at::Tensor tokens = is_map ? ToTokens(hidden) : hidden;
    const at::Tensor predicted = last_->Forward(at::silu(second_->Forward(at::silu(first_->Forward(tokens)))));
    return 1 - Cosine(predicted.to(at::kFloat), target.to(at::kFloat)).mean(1);
  }

 private:
  const Linear* first_;
  const Linear* second_;
  const Linear* last_;
};

class RepaObjective : public Objective {
 public:
  RepaObjective(std::shared_ptr<const Objective> inner, double weight, int64_t token_pixels)
      : inner_(std::move(inner)), weight_(weight), token_pixels_(token_pixels) {}

  Example Prepare(const TensorMap& batch, const Rng& rng, int64_t step, const InferFn& infer) const override {
    Example example = inner_->Prepare(batch, rng, step, SkippingRepaHead(infer));
    at::Tensor features = batch.at(keys::kPatchFeatures);
    // Tokens do not tell the head how they are laid out.
    if (token_pixels_ > 0) {
      const at::Tensor& image = batch.at(keys::kImage);
      features = Resized(features, {image.size(2) / token_pixels_, image.size(3) / token_pixels_});
    }
    example.inputs[keys::kPatchFeatures] = features;
    return example;
  }

  at::Tensor Loss(const TensorMap& outputs, const TensorMap& targets) const override {
    return inner_->Loss(outputs, targets) + weight_ * outputs.at(kLoss);
  }

 private:
  std::shared_ptr<const Objective> inner_;
  double weight_;
  int64_t token_pixels_;
};

}  // namespace

Network WithRepaHead(const Network& network, const RepaConfig& config, const HiddenLayer& hidden) {
  const auto head = std::make_shared<Head>(hidden.width, config);
  const auto forward = [head](const Tensors& in, const Rng&) { return Tensors{head->Loss(in[0], in[1])}; };
  Network aligned;
  for (const Block& block : network.blocks()) {
    aligned.Add(block);
    if (std::ranges::count(block.writes, hidden.name) > 0)
      aligned.Add({kBlock, {hidden.name, keys::kPatchFeatures}, {kLoss}, forward, head->Parameters(kBlock), head});
  }
  CHECK_EQ(aligned.blocks().size(), network.blocks().size() + 1) << "no block writes " << hidden.name;
  return aligned;
}

std::shared_ptr<const Objective> WithRepaLoss(std::shared_ptr<const Objective> objective, const RepaConfig& config,
                                              const HiddenLayer& hidden) {
  CHECK(!objective->couples_samples());
  return std::make_shared<RepaObjective>(std::move(objective), config.weight(), hidden.token_pixels);
}

InferFn SkippingRepaHead(InferFn infer) {
  return [infer = std::move(infer)](TensorMap inputs) {
    inputs[keys::kPatchFeatures] = at::empty({0});
    TensorMap outputs = infer(inputs);
    outputs.erase(kLoss);
    return outputs;
  };
}

}  // namespace dalle2
