#include "dalle2/compat/prior_weights.h"

#include "dalle2/base/status.h"

namespace dalle2 {
namespace {

std::string RotaryName(int layer) { return absl::StrCat("causal_transformer.layers.", layer, ".0.rotary_emb.freqs"); }

at::Tensor RotaryFrequencies(const PriorNetworkConfig& net) {
  const int turned = std::min(net.dim_head(), 32);
  return at::pow(10000.0, at::arange(0, turned, 2, at::kFloat) / -turned);
}

}  // namespace

absl::StatusOr<Imported> ImportPrior(const TorchFile& file, const ModelLayout& layout) {
  const PriorNetworkConfig& net = layout.config.prior().net();
  PythonNames names = {.prefix = "net.",
                       .ema_prefix = "ema_model.net.",
                       .schedule = "noise_scheduler.",
                       .optimizer = "optimizer",
                       .steps = "step"};
  if (net.rotary_emb()) {
    // Nothing else in the file tells that it was trained without.
    const Pickled& model = file.root()["model"].entries.empty() ? file.root() : file.root()["model"];
    if (!model["net.learned_query"].text.empty() && model["net." + RotaryName(0)].text.empty())
      return BadInput("it was trained with rotary_emb false. Give the config that it was trained with.");
    names.unused[RotaryName(0)] = RotaryFrequencies(net).sizes().vec();
  }
  if (net.max_text_len() == 0) names.unused["null_text_encodings"] = {1, 0, net.dim()};
  return ImportNetwork(file, layout, names);
}

TensorMap ExportPrior(const ModelLayout& layout, const TensorMap& weights) {
  const PriorNetworkConfig& net = layout.config.prior().net();
  TensorMap state = {{"net.null_text_encodings", at::empty({1, 0, net.dim()})}};
  for (const auto& [name, tensor] : weights) state["net." + name] = tensor;
  for (int layer = 0; layer < net.depth() && net.rotary_emb(); ++layer)
    state["net." + RotaryName(layer)] = RotaryFrequencies(net);
  AddSchedule("noise_scheduler.", layout.config.prior().diffusion(), layout.alpha_bar, state);
  return state;
}

}  // namespace dalle2
