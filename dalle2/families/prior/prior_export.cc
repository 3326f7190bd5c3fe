// PriorFormat's export.

#include "dalle2/families/prior/prior_format.h"
#include "dalle2/families/prior/prior_versions.h"

namespace dalle2 {
namespace {

at::Tensor RotaryFrequencies(const PriorNetworkConfig& net) {
  const int turned = std::min(net.dim_head(), 32);
  return at::pow(10000.0, at::arange(0, turned, 2, at::kFloat) / -turned);
}

}  // namespace

absl::StatusOr<Exported> PriorFormat::Export(const ExportRequest& request) const {
  const ModelLayout& layout = request.layout;
  const PriorNetworkConfig& net = layout.config.prior().net();
  TensorMap state = {{"net.null_text_encodings", at::empty({1, 0, net.dim()})}};
  for (const auto& [name, tensor] : request.weights) state["net." + name] = tensor;
  for (int layer = 0; layer < net.depth() && net.rotary_emb(); ++layer)
    state["net." + RotaryName(layer)] = RotaryFrequencies(net);
  AddSchedule("noise_scheduler.", layout.config.prior().diffusion(), layout.alpha_bar, state);
  return Exported{state};
}

}  // namespace dalle2
