#include "dalle2/optim/adamw.h"

#include <cmath>
#include <numbers>

namespace dalle2 {

double LearningRate(const OptimizerConfig& config, int64_t step) {
  double lr = config.lr();
  if (const int64_t length = config.cosine_decay_steps(); length > 0) {
    const double progress = static_cast<double>(std::min(step - 1, length)) / static_cast<double>(length);
    lr = std::lerp(config.min_lr(), lr, (1 + std::cos(std::numbers::pi * progress)) / 2);
  }
  return step < config.warmup_steps() ? lr * static_cast<double>(step) / static_cast<double>(config.warmup_steps())
                                      : lr;
}

AdamW::AdamW(OptimizerConfig config, std::vector<Slice> slices)
    : config_(std::move(config)), slices_(std::move(slices)), updates_(at::zeros({}, slices_.at(0).weights.options())) {
  for (const Slice& slice : slices_) {
    first_moments_.push_back(at::zeros_like(slice.weights));
    second_moments_.push_back(at::zeros_like(slice.weights));
  }
}

// In two levels: one fp32 running sum over millions of squares loses three digits.
at::Tensor AdamW::GradientNorm() const {
  Tensors rows;
  for (const Slice& slice : slices_) rows.push_back(at::linalg_vector_norm(slice.gradients.view({-1, 1024}), 2, 1));
  return at::linalg_vector_norm(at::cat(rows).to(at::kDouble)).to(at::kFloat);
}

AdamW::Outcome AdamW::Step(double lr, const at::Tensor& loss, const at::Tensor& loss_scale) {
  const at::Tensor norm = GradientNorm() / loss_scale;
  const at::Tensor skipped = (~(norm.isfinite() & loss.isfinite())).to(at::kFloat);
  at::Tensor divisor = loss_scale;
  if (config_.max_grad_norm() > 0) divisor = divisor * ((norm + 1e-6) / config_.max_grad_norm()).clamp_min(1);
  updates_.add_(1 - skipped);
  for (const bool decays : {true, false}) {
    Tensors weights;
    Tensors gradients;
    Tensors first;
    Tensors second;
    for (size_t i = 0; i < slices_.size(); ++i) {
      if (slices_[i].decays != decays) continue;
      weights.push_back(slices_[i].weights);
      gradients.push_back(slices_[i].gradients);
      first.push_back(first_moments_[i]);
      second.push_back(second_moments_[i]);
    }
    if (weights.empty()) continue;
    at::_fused_adamw_(weights, gradients, first, second, {}, Tensors(weights.size(), updates_), lr, config_.beta1(),
                      config_.beta2(), decays ? config_.weight_decay() : 0, config_.eps(), /*amsgrad=*/false,
                      /*maximize=*/false, divisor, skipped);
  }
  return {norm, skipped};
}

}  // namespace dalle2
