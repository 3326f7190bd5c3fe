#include "dalle2/model/vae/vae.h"

#include <cmath>

#include "dalle2/nn/autocast.h"
#include "dalle2/nn/layers.h"

namespace dalle2 {

void Vae::SetEncoderPrecision(at::ScalarType precision) {
  if (std::exchange(encoder_precision_, precision) == precision) return;
  for (const NamedParameter& named : Parameters()) {
    at::Tensor& value = named.parameter->value;
    const auto owns = [&](const Step& step) { return named.name.starts_with(step.name + "."); };
    if (value.dim() == 4 && std::ranges::any_of(encoder_, owns))
      value = value.to(precision, /*non_blocking=*/false, /*copy=*/false, at::MemoryFormat::ChannelsLast);
  }
}

at::Tensor Vae::Encode(const at::Tensor& pictures) const {
  const AutocastScope autocast(pictures.device(), encoder_precision_);
  return Run(encoder_, pictures).to(at::kFloat);
}

at::Tensor Vae::Run(const Steps& steps, at::Tensor x) {
  for (const Step& step : steps) x = step.run(x);
  return x;
}

void Vae::Then(Steps& steps, std::function<at::Tensor(const at::Tensor&)> next) {
  steps.back().run = [first = steps.back().run, next = std::move(next)](const at::Tensor& x) { return next(first(x)); };
}

at::Tensor Vae::Doubled(const at::Tensor& map) {
  return at::upsample_nearest2d(map, {2 * map.size(2), 2 * map.size(3)});
}

at::Tensor Vae::Scores(const at::Tensor& encoded) const { return ToTokens(encoded); }

at::Tensor Vae::Nearness(const at::Tensor& latent) const {
  // Minus half the squared distance, but for the latent's own length.
  return at::linear(ToTokens(latent), Codebook(), Codebook().square().sum(1) / -2);
}

at::Tensor Vae::Embed(const at::Tensor& tokens, int64_t rows) const {
  return at::embedding(Codebook(), tokens.unflatten(1, {rows, -1})).permute({0, 3, 1, 2});
}

at::Tensor Vae::Decode(const at::Tensor& tokens) const {
  return Run(decoder_, Embed(tokens, std::llround(std::sqrt(tokens.size(1))))).clamp(0, 1);
}

at::Tensor Vae::Latent(const at::Tensor& pictures) const {
  const at::Tensor encoded = Encode(pictures);
  return Embed(Scores(encoded).argmax(2), encoded.size(2));
}

at::Tensor Vae::DecodeLatent(const at::Tensor& latent) const {
  return Run(decoder_, Embed(Nearness(latent).argmax(2), latent.size(2))).clamp(0, 1);
}

}  // namespace dalle2
