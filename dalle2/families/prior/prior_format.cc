#include "dalle2/families/prior/prior_format.h"

#include "dalle2/base/status.h"
#include "dalle2/compat/dalle2_pytorch.h"
#include "dalle2/compat/unet_weights.h"
#include "dalle2/families/prior/prior_json.h"
#include "dalle2/families/prior/prior_versions.h"
#include "dalle2/model/prior/prior.h"

namespace dalle2 {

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

absl::StatusOr<Json> PriorFormat::StoredConfig(const TorchFile& file, std::vector<std::string>& notes) const {
  return StoredTrainingConfig(file, "prior", notes);
}

Versions PriorFormat::versions() const { return PriorVersions(); }

absl::Status PriorFormat::AdaptTo(const Version& version, Config& config, std::vector<std::string>& notes) const {
  AdaptPrior(version, config, notes);
  return absl::OkStatus();
}

absl::StatusOr<Imported> PriorFormat::ImportWithConfig(const NetworkRequest& request) const {
  const Pickled& model = StateDictOf(request.file);
  const auto has = [&](const std::string& name) { return TorchFile::IsTensor(model["net." + name]); };
  // Nothing else in the file tells that it was trained without.
  if (request.layout.config.prior().net().rotary_emb() && has("learned_query") && !has(RotaryName(0)))
    return BadInput("it was trained with rotary_emb false. Give the config that it was trained with.");
  return ImportNetwork(request.file, request.layout, PriorNames(request.version, request.layout));
}

}  // namespace dalle2
