#include "dalle2/families/prior/prior_format.h"

#include "dalle2/base/status.h"
#include "dalle2/compat/unet_weights.h"
#include "dalle2/families/prior/prior_json.h"
#include "dalle2/model/prior/prior.h"

namespace dalle2 {
namespace {

std::string RotaryName(int layer) { return absl::StrCat("causal_transformer.layers.", layer, ".0.rotary_emb.freqs"); }

at::Tensor RotaryFrequencies(const PriorNetworkConfig& net) {
  const int turned = std::min(net.dim_head(), 32);
  return at::pow(10000.0, at::arange(0, turned, 2, at::kFloat) / -turned);
}

}  // namespace

void PriorFormat::Describe(const Task& task, ModelLayout& layout) const {
  const DiffusionProcess& process = static_cast<const Prior&>(*task.objective).process();
  for (int t = 0; t < process.config().timesteps(); ++t) layout.alpha_bar.push_back(process.alpha_bar(t));
}

bool PriorFormat::RecognizesJson(const Json& json) const { return json.contains("prior"); }

absl::StatusOr<Recipe> PriorFormat::ReadJson(const Json& json, std::vector<std::string>& notes) const {
  Recipe recipe;
  ASSIGN_OR_RETURN(*recipe.add_stage()->mutable_config(), TranslatePriorJson(json, notes));
  return recipe;
}

// DALLE2-pytorch saves either U-Nets or one prior.
int64_t PriorFormat::CountNetworks(const TorchFile& file) const { return CountUnets(file) == 0 ? 1 : 0; }

Versions PriorFormat::versions() const { return {"DALLE2-pytorch", {{1, 15, 6}}, {1, 15, 6}, {1, 15, 6}}; }

absl::StatusOr<Imported> PriorFormat::ImportWithConfig(const NetworkRequest& request) const {
  const auto& [file, layout, stage, version] = request;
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
