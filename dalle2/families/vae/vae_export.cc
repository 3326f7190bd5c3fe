// VaeFormat's export: a VAE that we trained, as DALLE-pytorch's DiscreteVAE.

#include "dalle2/base/status.h"
#include "dalle2/families/vae/vae_format.h"

namespace dalle2 {

Json VaeHparams(const VaeConfig& vae, int image_size) {
  Json hparams = FieldsAsJson(vae.discrete(), {"anneal_rate", "temp_min"});
  hparams["image_size"] = image_size;
  return hparams;
}

absl::StatusOr<ExportPlan> VaeFormat::PlanExport(const PlanRequest& request) const {
  const Config& config = request.stages[0];
  if (!config.vae().has_discrete())
    return BadInput("a pretrained VAE is as it was imported. Give Python its own files.");
  return ExportPlan{.package = "dalle-pytorch",
                    .version = kExportedDallePytorch,
                    .config = {{"hparams", VaeHparams(config.vae(), config.data().image_size())}}};
}

absl::StatusOr<TensorMap> VaeFormat::Export(const ExportRequest& request) const { return request.weights; }

}  // namespace dalle2
