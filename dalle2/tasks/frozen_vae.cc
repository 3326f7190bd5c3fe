#include "dalle2/tasks/frozen_vae.h"

#include "dalle2/base/status.h"
#include "dalle2/checkpoint/checkpoint.h"
#include "dalle2/checkpoint/history.h"
#include "dalle2/model/vae/kinds.h"
#include "dalle2/nn/frozen.h"
#include "dalle2/tasks/pretrained.h"

namespace dalle2 {

absl::StatusOr<std::shared_ptr<const FrozenVae>> FrozenVae::Load(const std::string& name, const Path& run_folder) {
  const absl::StatusOr<Path> found = FindCheckpoint(ResolveStage(name, run_folder));
  if (!found.ok())
    return BadInput("encoder.vae: ", found.status().message(),
                    " `dalle2 convert import` makes one of a pretrained VAE.");
  ASSIGN_OR_RETURN(CheckpointReader reader, CheckpointReader::Open(*found));
  std::shared_ptr<FrozenVae> frozen(new FrozenVae());
  frozen->config_ = reader.manifest().config();
  if (!frozen->config_.has_vae()) return BadInput("encoder.vae: ", found->string(), " is not a checkpoint of a VAE.");
  ASSIGN_OR_RETURN(frozen->vae_, MakeVae(frozen->config_.vae()));
  for (const auto& [key, parameter] : frozen->vae_->Parameters()) parameter->value = at::empty(parameter->shape);
  RETURN_IF_ERROR(reader.ReadWeights(frozen->weights(), /*averaged=*/true).status());
  frozen->identity_ = Identity("VAE", name, FingerprintWeights(frozen->vae_->Parameters(), 0));
  return frozen;
}

TensorMap FrozenVae::weights() const {
  TensorMap all;
  for (const auto& [name, parameter] : vae_->Parameters()) all[name] = parameter->value;
  return all;
}

const Vae& FrozenVae::On(at::Device device) const {
  for (const auto& [name, parameter] : vae_->Parameters()) parameter->value = ToDevice(parameter->value, device);
  return *vae_;
}

const Vae& FrozenVae::ForEncoding(at::Device device, at::ScalarType precision) const {
  if (!device.is_cpu() && precision == at::kBFloat16) vae_->SetEncoderPrecision(precision);
  return On(device);
}

absl::Status FrozenVae::CheckFits(const Config& config) const {
  const auto [tokens, latent_dim, stride, channels] = shape();
  const int64_t size = config.data().image_size();
  if (size < 1 || size % stride != 0)
    return BadInput("data.image_size is ", size, ", and the VAE has a token for each ", stride,
                    " pixels. Set it to a multiple of that.");
  if (const DalleConfig& dalle = config.dalle(); config.has_dalle()) {
    if (dalle.image_fmap_size() != size / stride) {
      return BadInput("the VAE makes ", size / stride, " by ", size / stride, " tokens of a picture of ", size,
                      " pixels, and the model takes ", dalle.image_fmap_size(), " by ", dalle.image_fmap_size(),
                      ". Set dalle.image_fmap_size=", size / stride,
                      ", or data.image_size=", dalle.image_fmap_size() * stride, ".");
    }
    if (dalle.num_image_tokens() != tokens)
      return BadInput("the VAE has ", tokens, " tokens, and the model has ", dalle.num_image_tokens(),
                      ". Set dalle.num_image_tokens=", tokens, ".");
  }
  if (const DecoderConfig& decoder = config.decoder();
      decoder.has_latent() && (decoder.latent().stride() != stride || decoder.unet().channels() != latent_dim)) {
    return BadInput("the VAE's latents have another shape than the U-Net's. Set decoder.latent.stride=", stride,
                    " and decoder.unet.channels=", latent_dim, ".");
  }
  return absl::OkStatus();
}

}  // namespace dalle2
