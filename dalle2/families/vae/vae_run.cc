#include "dalle2/families/vae/vae_run.h"

#include "dalle2/base/status.h"
#include "dalle2/model/vae/kinds.h"

namespace dalle2 {

absl::StatusOr<std::unique_ptr<Vae>> VaeOfConfig(const Config& config) {
  if (!config.has_vae()) return BadInput("it is not a checkpoint of a VAE.");
  return MakeVae(config.vae());
}

}  // namespace dalle2
