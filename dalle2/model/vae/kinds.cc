#include "dalle2/model/vae/kinds.h"

#include "dalle2/base/status.h"
#include "dalle2/model/vae/discrete.h"
#include "dalle2/model/vae/openai.h"
#include "dalle2/model/vae/vqgan.h"

namespace dalle2 {

absl::StatusOr<std::unique_ptr<Vae>> MakeVae(const VaeConfig& config) {
  if (config.has_openai()) return std::make_unique<OpenAiVae>(config.openai());
  if (config.has_vqgan()) {
    const VqganConfig& vqgan = config.vqgan();
    if (vqgan.ch() % 32 != 0 || vqgan.ch_mult_size() > 14 ||
        std::min({vqgan.ch(), vqgan.ch_mult_size(), vqgan.n_embed(), vqgan.embed_dim(), vqgan.z_channels(),
                  vqgan.num_res_blocks()}) < 1) {
      return BadInput(
          "a VQGAN needs n_embed, embed_dim, z_channels, num_res_blocks, up to 14 ch_mult, and a ch that is a multiple "
          "of 32.");
    }
    return std::make_unique<Vqgan>(vqgan);
  }
  const DiscreteVaeConfig& discrete = config.discrete();
  if (discrete.reinmax() && !discrete.straight_through())
    return BadInput("vae.discrete.reinmax needs vae.discrete.straight_through=true.");
  if (discrete.temp_min() > discrete.temperature())
    return BadInput("vae.discrete.temp_min is above vae.discrete.temperature. Lower it.");
  return std::make_unique<DiscreteVae>(discrete);
}

}  // namespace dalle2
