#include "dalle2/tasks/imagen_task.h"

#include "absl/strings/str_replace.h"
#include "dalle2/base/status.h"
#include "dalle2/model/imagen/imagen.h"
#include "dalle2/model/imagen/unet.h"
#include "dalle2/tasks/feed.h"

namespace dalle2 {

SampleSpec SpecOf(const ImagenConfig& config) {
  const ImagenUnetConfig& unet = config.unet();
  return {.channels = unet.channels(),
          .text_encoding_dim = unet.cond_on_text() ? unet.text_embed_dim() : 0,
          .context_length = unet.max_text_len()};
}

absl::StatusOr<Task> MakeImagenTask(const Config& config, at::Device /*device*/) {
  ASSIGN_OR_RETURN(const std::shared_ptr<const Imagen> imagen,
                   Imagen::Create(config.imagen(), config.data().image_size()));
  Task task = {.config = config, .network = BuildImagenUnet(imagen->config()), .objective = imagen};
  *task.config.mutable_imagen() = imagen->config();
  RETURN_IF_ERROR(AddFeed(SpecOf(imagen->config()), task));
  task.draw = [imagen](const TensorMap& batch, const Rng& rng, const InferFn& infer) {
    return imagen->Draw(batch, rng, infer);
  };
  return task;
}

Shapes UnusedInPython(const ImagenConfig& resolved) {
  ImagenConfig whole = resolved;
  whole.mutable_unet()->set_cond_on_text(true);
  const Network network = BuildImagenUnet(whole);
  Shapes all;
  for (const auto& [name, parameter] : network.Parameters()) all[name] = parameter->shape;
  Shapes unused;
  for (const auto& [name, shape] : all) {
    if (!resolved.unet().cond_on_text() && (name.starts_with("null_text_") || name.starts_with("attn_pool.")))
      unused[name] = shape;
    // Linear cross-attention has no use for these.
    for (const char* scale : {"q_scale", "k_scale"}) {
      if (const std::string other = absl::StrReplaceAll(name, {{"null_kv", scale}}); !all.contains(other))
        unused[other] = {shape[1]};
    }
  }
  return unused;
}

}  // namespace dalle2
