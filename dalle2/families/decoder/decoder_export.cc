// DecoderFormat's export.

#include "dalle2/base/status.h"
#include "dalle2/compat/dalle2_pytorch.h"
#include "dalle2/compat/unet_weights.h"
#include "dalle2/families/decoder/decoder_format.h"
#include "dalle2/families/decoder/decoder_versions.h"

namespace dalle2 {
namespace {

void WarnOfDifferences(const DecoderConfig& decoder, int64_t stage) {
  const UnetConfig& unet = decoder.unet();
  LOG_IF(WARNING, decoder.has_latent())
      << "Python has another kind of VAE for latents, and cannot use this stage with ours.";
  LOG_IF(WARNING, stage > 0 && unet.image_embed_dim() > 0)
      << "Python cannot load this upsampler: it gives image embeddings to the first U-Net only.";
  LOG_IF(WARNING, decoder.normalize_image_embeds() && unet.image_embed_dim() > 0)
      << "this decoder expects image embeddings of unit length, and Python will not scale them.";
  const double python_scale = unet.cosine_sim_self_attn() ? 16 : 1.0 / unet.attn_dim_head();
  LOG_IF(WARNING, unet.self_attn_scale() != python_scale)
      << "Python has no decoder.unet.self_attn_scale, so it will compute something else with these weights.";
  const int last_channels =
      unet.init_dim() + (unet.memory_efficient() ? unet.init_dim() : unet.dim() * unet.dim_mults(0));
  LOG_IF(WARNING, last_channels != 2 * unet.dim())
      << "Python cannot load this U-Net: its last block takes 2 * dim channels, whatever init_dim and dim_mults say.";
}

}  // namespace

absl::StatusOr<Exported> DecoderFormat::Export(const ExportRequest& request) const {
  const DecoderConfig& decoder = request.layout.config.decoder();
  const PythonNames names = DecoderNames(kNewestDalle2Pytorch, request.layout, request.stage);
  TensorMap state = UnetStateDict(names, request.weights);
  AddSchedule(names.schedule, decoder.diffusion(), request.layout.alpha_bar, state);
  if (decoder.unet().lowres_noise_cond()) {
    const at::Tensor alpha_bar = (1 - at::linspace(1e-4, 0.02, 1000, at::kDouble)).cumprod(0);
    AddSchedule(absl::StrCat("lowres_conds.", request.stage, ".noise_scheduler."), {},
                {alpha_bar.data_ptr<double>(), alpha_bar.data_ptr<double>() + 1000}, state);
  }
  WarnOfDifferences(decoder, request.stage);
  return Exported{state};
}

}  // namespace dalle2
