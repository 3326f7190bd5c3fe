#include "dalle2/families/dit/dit_family.h"

#include "dalle2/base/status.h"
#include "dalle2/data/batch.h"
#include "dalle2/families/dit/pixart_format.h"
#include "dalle2/families/repa.h"
#include "dalle2/model/dit/dit.h"
#include "dalle2/model/dit/layers.h"
#include "dalle2/model/dit/transformer.h"

namespace dalle2 {
namespace {

absl::Status AddRepaToLayer(const DitConfig& resolved, Task& task) {
  const DitTransformerConfig& transformer = resolved.transformer();
  const int layers = transformer.num_layers();
  const int layer = resolved.repa().has_layer() ? resolved.repa().layer() : std::max((2 * layers + 3) / 7, 1);
  if (layer > layers) return BadInput("dit.repa.layer is ", layer, ", and the transformer has ", layers, ". Lower it.");
  const HiddenLayer hidden = {.name = DitLayerName(layer - 1),
                              .width = WidthOf(transformer),
                              .token_pixels = StrideOf(resolved) * transformer.patch_size()};
  AddRepa(resolved.repa(), hidden, task);
  return absl::OkStatus();
}

}  // namespace

ModelInputs DitFamily::Inputs() const {
  const DitConfig& dit = config().dit();
  const DitTransformerConfig& transformer = dit.transformer();
  return {.sample = {.channels = dit.has_latent() ? 3 : ChannelsOf(dit),
                     .text_encoding_dim = transformer.caption_channels(),
                     .latent_channels = dit.has_latent() ? ChannelsOf(dit) : 0,
                     .latent_stride = dit.has_latent() ? StrideOf(dit) : 0,
                     .empty_text_encoding = CanBeGuided(dit),
                     .context_length = transformer.max_text_len()},
          .t5 = true,
          .vae = dit.has_latent(),
          .t5_tokens = transformer.max_text_len(),
          .t5_dim_key = "dit.transformer.caption_channels",
          .latent_scale = dit.latent().scale(),
          .repa = dit.has_repa() ? std::optional(dit.repa()) : std::nullopt};
}

absl::StatusOr<Task> DitFamily::MakeModel(at::Device device) const {
  const int64_t size = config().data().image_size();
  ASSIGN_OR_RETURN(const std::shared_ptr<const Dit> dit, Dit::Create(config().dit(), size, device));
  Task task = {.config = config(), .network = BuildDitTransformer(dit->config()), .objective = dit};
  *task.config.mutable_dit() = dit->config();
  task.blank_batch = [spec = Inputs().sample, size](int64_t samples) {
    TensorMap batch = BlankBatch(spec, size, samples);
    batch[keys::kTextEncodings] = at::zeros({samples, spec.context_length, spec.text_encoding_dim});
    return batch;
  };
  task.generate = [dit](const TensorMap& batch, const Rng& rng, const InferFn& infer) {
    return dit->Generate(batch, rng, infer);
  };
  if (dit->config().has_repa()) RETURN_IF_ERROR(AddRepaToLayer(dit->config(), task));
  return task;
}

absl::Status DitFamily::CheckVae(const Vae::Shape& shape) const {
  const DitConfig& dit = config().dit();
  if (!dit.has_latent() || (StrideOf(dit) == shape.stride && ChannelsOf(dit) == shape.latent_dim))
    return absl::OkStatus();
  return BadInput("the VAE's latents have another shape than the transformer's. Set dit.latent.stride=", shape.stride,
                  " and dit.transformer.in_channels=", shape.latent_dim, ".");
}

SamplingTraits DitFamily::Traits() const {
  return {.is_diffusion = true,
          .can_be_guided = CanBeGuided(config().dit()),
          .cond_scale = config().dit().sampler().cond_scale()};
}

absl::StatusOr<Generator> DitFamily::MakeGenerator(at::Device device, const SampleOptions& options) const {
  ASSIGN_OR_RETURN(const std::shared_ptr<const Dit> dit,
                   Dit::Create(config().dit(), config().data().image_size(), device));
  const auto generate = [=](const TensorMap& batch, const Rng& rng, const InferFn& infer) {
    return dit->Generate(batch, rng, infer, options);
  };
  return Generator{BuildDitTransformer(dit->config()), generate, dit->config().sampler().steps()};
}

std::vector<int64_t> DitFamily::NoiseShape(const SampleOptions& options) const {
  const int64_t trained = config().data().image_size();
  return InputShape(config().dit(), options.size.value_or(ImageSize{trained, trained}));
}

absl::StatusOr<int64_t> DitFamily::SideMultiple() const {
  return StrideOf(config().dit()) * config().dit().transformer().patch_size();
}

const PythonFormat& DitFamily::Python() const {
  static const PixArtFormat format;
  return format;
}

}  // namespace dalle2
