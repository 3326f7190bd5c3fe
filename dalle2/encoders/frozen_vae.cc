#include "dalle2/encoders/frozen_vae.h"

#include "dalle2/base/status.h"
#include "dalle2/checkpoint/checkpoint.h"
#include "dalle2/checkpoint/history.h"
#include "dalle2/encoders/pretrained.h"
#include "dalle2/families/vae/vae_run.h"
#include "dalle2/nn/frozen.h"

namespace dalle2 {

absl::StatusOr<std::shared_ptr<const FrozenVae>> FrozenVae::Load(const std::string& name, const Path& run_folder) {
  const absl::StatusOr<Path> found = FindCheckpoint(ResolveStage(name, run_folder));
  if (!found.ok())
    return BadInput("encoder.vae: ", found.status().message(),
                    " `dalle2 convert import` makes one of a pretrained VAE.");
  ASSIGN_OR_RETURN(CheckpointReader reader, CheckpointReader::Open(*found));
  std::shared_ptr<FrozenVae> frozen(new FrozenVae());
  frozen->config_ = reader.manifest().config();
  absl::StatusOr<std::unique_ptr<Vae>> vae = VaeOfConfig(frozen->config_);
  RETURN_IF_ERROR(At("encoder.vae: " + found->string(), vae.status()));
  frozen->vae_ = *std::move(vae);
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

absl::Status FrozenVae::CheckFits(const Family& family) const {
  const int64_t stride = shape().stride;
  const int64_t size = family.config().data().image_size();
  if (size < 1 || size % stride != 0)
    return BadInput("data.image_size is ", size, ", and the VAE has a token for each ", stride,
                    " pixels. Set it to a multiple of that.");
  return family.CheckVae(shape());
}

}  // namespace dalle2
