#include "dalle2/tasks/decoder_task.h"

#include "dalle2/base/status.h"
#include "dalle2/model/unet/decoder.h"
#include "dalle2/model/unet/unet.h"
#include "dalle2/tasks/feed.h"

namespace dalle2 {
namespace {

void RemarkOnLengths(const DecoderConfig& config, const TensorMap& batch) {
  if (!batch.contains("image_embed")) return;
  const at::Tensor lengths = batch.at("image_embed").norm(2, 1);
  if ((lengths - 1).abs().max().item<double>() < 0.01) return;
  LOG(INFO) << "The image embeddings have lengths such as " << lengths.max().item<float>()
            << (config.normalize_image_embeds()
                    ? ", and are scaled to 1. decoder.normalize_image_embeds=false keeps them as they are."
                    : ", and are used as they are. decoder.normalize_image_embeds=true scales them to 1.");
}

}  // namespace

SampleSpec SpecOf(const DecoderConfig& config) {
  const UnetConfig& unet = config.unet();
  return {.channels = config.has_latent() ? 3 : unet.channels(),
          .image_embed_dim = unet.image_embed_dim(),
          .text_encoding_dim = unet.cond_on_text_encodings() ? unet.text_embed_dim() : 0};
}

absl::StatusOr<Task> MakeDecoderTask(const Config& config, at::Device device) {
  ASSIGN_OR_RETURN(const std::shared_ptr<const Decoder> decoder,
                   Decoder::Create(config.decoder(), config.data().image_size(), device));
  Task task = {.config = config, .network = BuildUnet(decoder->config().unet()), .objective = decoder};
  *task.config.mutable_decoder() = decoder->config();
  RETURN_IF_ERROR(AddFeed(SpecOf(decoder->config()), task));
  if (decoder->config().has_latent()) {
    task.blank_batch = [decoder, usual = task.blank_batch](int64_t samples) {
      TensorMap batch = usual(samples);
      batch["latent"] = batch["lowres_latent"] = at::zeros(decoder->shape()).repeat({samples, 1, 1, 1});
      return batch;
    };
  }
  task.remark_on = [decoder](const TensorMap& batch) { RemarkOnLengths(decoder->config(), batch); };
  task.draw = [decoder](const TensorMap& batch, const Rng& rng, const InferFn& infer) {
    return decoder->Draw(batch, rng, infer);
  };
  return task;
}

}  // namespace dalle2
