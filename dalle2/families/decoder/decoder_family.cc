#include "dalle2/families/decoder/decoder_family.h"

#include "dalle2/base/status.h"
#include "dalle2/data/batch.h"
#include "dalle2/families/bucket_shapes.h"
#include "dalle2/families/decoder/decoder_format.h"
#include "dalle2/families/repa.h"
#include "dalle2/model/unet/decoder.h"
#include "dalle2/model/unet/lowres.h"
#include "dalle2/model/unet/options.h"
#include "dalle2/model/unet/unet.h"

namespace dalle2 {
namespace {

void RemarkOnLengths(const DecoderConfig& config, const TensorMap& batch) {
  if (!batch.contains(keys::kImageEmbed)) return;
  const at::Tensor lengths = batch.at(keys::kImageEmbed).norm(2, 1);
  if ((lengths - 1).abs().max().item<double>() < 0.01) return;
  LOG(INFO) << "The image embeddings have lengths such as " << lengths.max().item<float>()
            << (config.normalize_image_embeds()
                    ? ", and are scaled to 1. decoder.normalize_image_embeds=false keeps them as they are."
                    : ", and are used as they are. decoder.normalize_image_embeds=true scales them to 1.");
}

// The pixels on each side of one place of the U-Net's input.
int64_t Stride(const DecoderConfig& config) { return config.has_latent() ? config.latent().stride() : 1; }

absl::Status CheckUpsamplerOnBuckets(const DecoderConfig& config, const DataConfig& data) {
  if (!config.has_upsampler()) return absl::OkStatus();
  const UpsamplerConfig& upsampler = config.upsampler();
  RETURN_IF_ERROR(CheckShortestSide(data, upsampler.crop_size(), "decoder.upsampler.crop_size"));
  if (upsampler.blur_prob() == 0) return absl::OkStatus();
  // The blur mirrors the image at its edges, so the image must be larger than the kernel's radius.
  const int64_t radius = upsampler.blur_kernel_size().empty() ? 1 : std::ranges::max(upsampler.blur_kernel_size()) / 2;
  const int64_t pixels = upsampler.downsample_first() ? radius * data.image_size() / upsampler.from_size() : radius;
  return CheckShortestSide(data, pixels + 1, "decoder.upsampler.blur_kernel_size");
}

}  // namespace

ModelInputs DecoderFamily::Inputs() const {
  const DecoderConfig& decoder = config().decoder();
  const UnetConfig& unet = decoder.unet();
  return {.sample = {.channels = decoder.has_latent() ? 3 : unet.channels(),
                     .image_embed_dim = unet.image_embed_dim(),
                     .text_encoding_dim = unet.cond_on_text_encodings() ? unet.text_embed_dim() : 0,
                     .latent_channels = decoder.has_latent() ? unet.channels() : 0,
                     .latent_stride = decoder.has_latent() ? decoder.latent().stride() : 0},
          .clip = unet.image_embed_dim() > 0 || unet.cond_on_text_encodings(),
          .vae = decoder.has_latent(),
          .latent_scale = decoder.latent().scale(),
          .repa = decoder.has_repa() ? std::optional(decoder.repa()) : std::nullopt};
}

absl::StatusOr<Task> DecoderFamily::MakeModel(at::Device device) const {
  ASSIGN_OR_RETURN(const std::shared_ptr<const Decoder> decoder,
                   Decoder::Create(config().decoder(), config().data().image_size(), device));
  RETURN_IF_ERROR(CheckUpsamplerOnBuckets(decoder->config(), config().data()));
  Task task = {.config = config(), .network = BuildUnet(decoder->config().unet()), .objective = decoder};
  *task.config.mutable_decoder() = decoder->config();
  if (decoder->config().has_latent()) {
    const SampleSpec spec = DecoderFamily(task.config).Inputs().sample;
    task.blank_batch = [decoder, spec, size = config().data().image_size()](int64_t samples) {
      TensorMap batch = BlankBatch(spec, size, samples);
      batch[keys::kLatent] = batch[keys::kLowresLatent] = at::zeros(decoder->shape()).repeat({samples, 1, 1, 1});
      return batch;
    };
  }
  task.warn_about_first_batch = [decoder](const TensorMap& batch) { RemarkOnLengths(decoder->config(), batch); };
  task.generate = [decoder](const TensorMap& batch, const Rng& rng, const InferFn& infer) {
    return decoder->Generate(batch, rng, infer);
  };
  if (const DecoderConfig& resolved = decoder->config(); resolved.has_repa()) {
    const int64_t width = int64_t{resolved.unet().dim()} * *resolved.unet().dim_mults().rbegin();
    RETURN_IF_ERROR(AddRepaToUnet("decoder", resolved.repa(), width, resolved.upsampler().has_crop_size(), task));
  }
  return task;
}

absl::Status DecoderFamily::CheckVae(const Vae::Shape& shape) const {
  const DecoderConfig& decoder = config().decoder();
  if (!decoder.has_latent()) return absl::OkStatus();
  if (decoder.latent().stride() == shape.stride && decoder.unet().channels() == shape.latent_dim)
    return absl::OkStatus();
  return BadInput("the VAE's latents have another shape than the U-Net's. Set decoder.latent.stride=", shape.stride,
                  " and decoder.unet.channels=", shape.latent_dim, ".");
}

void DecoderFamily::Encode(const Vae& vae, TensorMap& batch) const {
  const DecoderConfig& decoder = config().decoder();
  Family::Encode(vae, batch);
  if (!decoder.has_upsampler()) return;
  // When sampling, the small image comes from the stage before.
  const auto& upsampler = decoder.upsampler();
  const at::Tensor small = batch.contains(keys::kLowresImage)
                               ? batch[keys::kLowresImage]
                               : ShrinkPictures(batch.at(keys::kImage), upsampler.from_size(),
                                                config().data().image_size(), upsampler.nearest());
  const auto enlarged = [&](int64_t side) { return side * config().data().image_size() / upsampler.from_size(); };
  const at::Tensor large = at::upsample_nearest2d(small, {enlarged(small.size(2)), enlarged(small.size(3))});
  batch[keys::kLowresLatent] = vae.Latent(large) * decoder.latent().scale();
}

SamplingTraits DecoderFamily::Traits() const {
  return {.from_size = config().decoder().upsampler().from_size(),
          .follows_prior = true,
          .is_diffusion = true,
          .can_be_guided = CanBeGuided(config().decoder()),
          .cond_scale = config().decoder().sampler().cond_scale()};
}

absl::StatusOr<Generator> DecoderFamily::MakeGenerator(at::Device device, const SampleOptions& options) const {
  const int64_t size = config().data().image_size();
  ASSIGN_OR_RETURN(const std::shared_ptr<const Decoder> decoder, Decoder::Create(config().decoder(), size, device));
  const auto generate = [=](const TensorMap& batch, const Rng& rng, const InferFn& infer) {
    // Each stage of a cascade has its own noise.
    return decoder->Generate(batch, decoder->config().has_upsampler() ? rng.Fork(size) : rng, infer, options);
  };
  return Generator{BuildUnet(decoder->config().unet()), generate, decoder->SamplingSteps()};
}

std::vector<int64_t> DecoderFamily::NoiseShape(const SampleOptions& options) const {
  const DecoderConfig& decoder = config().decoder();
  const int64_t trained = config().data().image_size();
  const ImageSize size = options.size.value_or(ImageSize{trained, trained});
  return {decoder.unet().channels(), size.height / Stride(decoder), size.width / Stride(decoder)};
}

absl::StatusOr<int64_t> DecoderFamily::SideMultiple() const {
  ASSIGN_OR_RETURN(const UnetConfig unet, ResolveUnet(config().decoder().unet()));
  return SizeMultiple(unet) * Stride(config().decoder());
}

absl::Status DecoderFamily::SettleSamplingKeys(Config& overridden) const {
  if (!config().decoder().has_upsampler()) overridden.mutable_decoder()->clear_upsampler();
  return absl::OkStatus();
}

const PythonFormat& DecoderFamily::Python() const {
  static const DecoderFormat format;
  return format;
}

}  // namespace dalle2
