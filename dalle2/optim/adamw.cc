#include "dalle2/optim/adamw.h"

#include <cmath>
#include <numbers>

#include "dalle2/optim/groups.h"

namespace dalle2 {

double LearningRate(const OptimizerConfig& config, int64_t step) {
  double lr = config.lr();
  if (const int64_t length = config.cosine_decay_steps(); length > 0) {
    const double progress = static_cast<double>(std::min(step - 1, length)) / static_cast<double>(length);
    lr = std::lerp(config.min_lr(), lr, (1 + std::cos(std::numbers::pi * progress)) / 2);
  }
  if (config.half_life_steps() > 0)
    lr = std::max(lr * std::exp2(static_cast<double>(1 - step) / config.half_life_steps()), config.min_lr());
  return step < config.warmup_steps() ? lr * static_cast<double>(step) / static_cast<double>(config.warmup_steps())
                                      : lr;
}

AdamW::Decision AdamW::Decide(const at::Tensor& scaled_norm, const at::Tensor& loss, const at::Tensor& loss_scale) {
  const at::Tensor norm = scaled_norm / loss_scale;
  const at::Tensor skipped = (~(norm.isfinite() & loss.isfinite())).to(at::kFloat);
  at::Tensor divisor = loss_scale.clone();
  if (config_.max_grad_norm() > 0) divisor = divisor * ((norm + 1e-6) / config_.max_grad_norm()).clamp_min(1);
  return {norm, skipped, divisor, updates_.add_(1 - skipped)};
}

void AdamW::Update(const std::vector<Slice>& slices, double lr, const Decision& decision) const {
  for (int group = 0; group < GroupCount(config_); ++group) UpdateGroup(slices, group, lr, decision);
}

void AdamW::UpdateGroup(const std::vector<Slice>& slices, int group, double lr, const Decision& decision) const {
  const GroupSettings settings = SettingsOf(config_, group);
  for (const bool decays : {true, false}) {
    Tensors weights;
    Tensors gradients;
    Tensors first;
    Tensors second;
    for (const Slice& slice : slices) {
      if (slice.group != group || slice.decays != decays || slice.weights.numel() == 0) continue;
      weights.push_back(slice.weights);
      gradients.push_back(slice.gradients);
      first.push_back(slice.first_moments);
      second.push_back(slice.second_moments);
    }
    if (weights.empty()) continue;
    at::_fused_adamw_(weights, gradients, first, second, {}, Tensors(weights.size(), decision.updates),
                      lr * settings.lr_scale, config_.beta1(), config_.beta2(), decays ? settings.weight_decay : 0,
                      config_.eps(),
                      /*amsgrad=*/false, /*maximize=*/false, /*grad_scale=*/decision.divisor,
                      /*found_inf=*/decision.skipped);
  }
}

}  // namespace dalle2
