#include "dalle2/families/imagen/imagen_family.h"

#include "dalle2/base/status.h"
#include "dalle2/families/bucket_shapes.h"
#include "dalle2/families/imagen/imagen_format.h"
#include "dalle2/families/repa.h"
#include "dalle2/model/imagen/imagen.h"
#include "dalle2/model/imagen/unet.h"
#include "dalle2/model/unet/options.h"

namespace dalle2 {

ModelInputs ImagenFamily::Inputs() const {
  const ImagenUnetConfig& unet = config().imagen().unet();
  return {.sample = {.channels = unet.channels(),
                     .text_encoding_dim = unet.cond_on_text() ? unet.text_embed_dim() : 0,
                     .context_length = unet.max_text_len()},
          .t5 = unet.cond_on_text(),
          .t5_tokens = unet.max_text_len(),
          .t5_dim_key = "imagen.unet.text_embed_dim",
          .repa = config().imagen().has_repa() ? std::optional(config().imagen().repa()) : std::nullopt};
}

absl::StatusOr<Task> ImagenFamily::MakeModel(at::Device /*device*/) const {
  ASSIGN_OR_RETURN(const std::shared_ptr<const Imagen> imagen,
                   Imagen::Create(config().imagen(), config().data().image_size()));
  RETURN_IF_ERROR(
      CheckShortestSide(config().data(), imagen->config().upsampler().crop_size(), "imagen.upsampler.crop_size"));
  Task task = {.config = config(), .network = BuildImagenUnet(imagen->config()), .objective = imagen};
  *task.config.mutable_imagen() = imagen->config();
  task.generate = [imagen](const TensorMap& batch, const Rng& rng, const InferFn& infer) {
    return imagen->Generate(batch, rng, infer);
  };
  if (const ImagenConfig& resolved = imagen->config(); resolved.has_repa()) {
    const int64_t width = int64_t{resolved.unet().dim()} * *resolved.unet().dim_mults().rbegin();
    RETURN_IF_ERROR(AddRepaToUnet("imagen", resolved.repa(), width, resolved.upsampler().has_crop_size(), task));
  }
  return task;
}

SamplingTraits ImagenFamily::Traits() const {
  return {.from_size = config().imagen().upsampler().from_size(),
          .is_diffusion = true,
          .can_be_guided = CanBeGuided(config().imagen()),
          .cond_scale = config().imagen().sampler().cond_scale()};
}

absl::StatusOr<Generator> ImagenFamily::MakeGenerator(at::Device /*device*/, const SampleOptions& options) const {
  const int64_t size = config().data().image_size();
  ASSIGN_OR_RETURN(const std::shared_ptr<const Imagen> imagen, Imagen::Create(config().imagen(), size));
  const auto generate = [=](const TensorMap& batch, const Rng& rng, const InferFn& infer) {
    // Each stage of a cascade has its own noise.
    return imagen->Generate(batch, imagen->config().has_upsampler() ? rng.Fork(size) : rng, infer, options);
  };
  return Generator{BuildImagenUnet(imagen->config()), generate, imagen->SamplingSteps()};
}

std::vector<int64_t> ImagenFamily::NoiseShape(const SampleOptions& options) const {
  const int64_t trained = config().data().image_size();
  const ImageSize size = options.size.value_or(ImageSize{trained, trained});
  return {config().imagen().unet().channels(), size.height, size.width};
}

absl::StatusOr<int64_t> ImagenFamily::SideMultiple() const {
  ImagenUnetConfig unet = config().imagen().unet();
  RETURN_IF_ERROR(ResolveImagenUnet(unet));
  return SizeMultiple(unet);
}

absl::Status ImagenFamily::SettleSamplingKeys(Config& overridden) const {
  const ImagenConfig& trained = config().imagen();
  if (!trained.has_upsampler()) overridden.mutable_imagen()->clear_upsampler();
  if (overridden.imagen().has_elucidated() == trained.has_elucidated()) return absl::OkStatus();
  return BadInput("it was not trained as imagen.elucidated, so that section has no meaning for it.");
}

const PythonFormat& ImagenFamily::Python() const {
  static const ImagenFormat format;
  return format;
}

}  // namespace dalle2
