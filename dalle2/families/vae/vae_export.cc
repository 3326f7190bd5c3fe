// VaeFormat's export.

#include "dalle2/base/status.h"
#include "dalle2/families/vae/vae_format.h"

namespace dalle2 {

PythonDict VaeHparams(const Config& config) {
  PythonDict dict = Hparams(config.vae().discrete(), {"anneal_rate", "temp_min"});
  dict.insert("image_size", config.data().image_size());
  return dict;
}

absl::Status VaeFormat::CheckExport(const Config& config) const {
  if (config.vae().has_discrete()) return absl::OkStatus();
  return BadInput("a pretrained VAE is as it was imported. Give Python its own files.");
}

absl::StatusOr<Exported> VaeFormat::Export(const ExportRequest& request) const {
  const TensorMap& weights = request.weights;
  return Exported{weights, DictOf({{"hparams", VaeHparams(request.layout.config)},
                                   {"weights", DictOf({weights.begin(), weights.end()})}})};
}

}  // namespace dalle2
