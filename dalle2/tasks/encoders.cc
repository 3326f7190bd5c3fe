#include "dalle2/tasks/encoders.h"

#include "dalle2/base/status.h"
#include "dalle2/model/unet/lowres.h"
#include "dalle2/tasks/pretrained.h"
#include "dalle2/text/bpe_tokenizer.h"

namespace dalle2 {
namespace {

absl::Status LoadTokenizer(const DalleConfig& dalle, const std::string& file, SampleSpec& spec, Encoders& encoders) {
  if (!file.empty()) {
    const absl::StatusOr<std::string> text = ReadFile(IsFolder(file) ? Path(file) / "tokenizer.json" : Path(file));
    RETURN_IF_ERROR(At("encoder.tokenizer", text.status()));
    absl::StatusOr<std::unique_ptr<Tokenizer>> own = MakeBpeTokenizer(*text);
    RETURN_IF_ERROR(At("encoder.tokenizer: " + file, own.status()));
    encoders.tokenizer = *std::move(own);
    spec.tokenizer = encoders.tokenizer.get();
  }
  encoders.identity.push_back(Identity("tokenizer", file.empty() ? "OpenAI's" : file, spec.tokenizer->fingerprint()));
  if (spec.tokenizer->vocab_size() <= dalle.num_text_tokens()) return absl::OkStatus();
  return BadInput(
      "the tokenizer has ", spec.tokenizer->vocab_size(), " tokens, and the model has room for ",
      dalle.num_text_tokens(),
      ". Set dalle.num_text_tokens to the first, or name the model's own tokenizer with encoder.tokenizer.");
}

void AddLatents(const DecoderConfig& decoder, int64_t size, const Vae& vae, TensorMap& batch) {
  if (batch.contains("image")) batch["latent"] = vae.Latent(batch["image"]) * decoder.latent().scale();
  if (!decoder.has_upsampler()) return;
  const at::Tensor small = batch.contains("small") ? batch["small"]
                                                   : ShrinkPictures(batch.at("image"), decoder.upsampler().from_size(),
                                                                    decoder.upsampler().nearest());
  batch["lowres_latent"] = vae.Latent(at::upsample_nearest2d(small, {size, size})) * decoder.latent().scale();
}

}  // namespace

EncoderConfig EncodersInUse(const Config& config) {
  EncoderConfig used = config.encoder();
  const UnetConfig& unet = config.decoder().unet();
  if (!config.has_prior() && unet.image_embed_dim() == 0 && !unet.cond_on_text_encodings()) used.clear_clip();
  if (!config.has_imagen() || !config.imagen().unet().cond_on_text()) used.clear_t5();
  if (!config.has_dalle() && !config.decoder().has_latent()) used.clear_vae();
  if (!config.has_dalle()) used.clear_tokenizer();
  return used;
}

std::vector<std::string> EncoderNames(const EncoderConfig& encoder) {
  std::vector<std::string> names = {encoder.clip(), encoder.t5(), encoder.vae(), encoder.tokenizer()};
  std::erase(names, "");
  return names;
}

absl::StatusOr<Encoders> Encoders::Load(const Config& config, const EncoderConfig& encoder, const Path& run_folder,
                                        SampleSpec& spec) {
  Encoders all;
  if (!encoder.clip().empty()) {
    ASSIGN_OR_RETURN(all.clip, FrozenClip::Load(encoder, run_folder));
    RETURN_IF_ERROR(all.clip->ConfigureInputs(spec));
    all.identity = all.clip->identity();
  } else if (!encoder.t5().empty()) {
    ASSIGN_OR_RETURN(all.t5, FrozenT5::Load(encoder));
    RETURN_IF_ERROR(all.t5->ConfigureInputs(spec));
    all.identity = all.t5->identity();
  } else if (config.has_dalle() && spec.tokenizer != nullptr) {
    RETURN_IF_ERROR(LoadTokenizer(config.dalle(), encoder.tokenizer(), spec, all));
  } else if (spec.tokenizer != nullptr) {
    all.identity = {Identity("tokenizer", "OpenAI's", spec.tokenizer->fingerprint())};
  }
  if (encoder.vae().empty()) return all;
  ASSIGN_OR_RETURN(all.vae, FrozenVae::Load(encoder.vae(), run_folder));
  RETURN_IF_ERROR(all.vae->CheckFits(config));
  spec.channels = static_cast<int>(all.vae->shape().channels);
  all.identity.push_back(all.vae->identity());
  return all;
}

TensorMap Encoders::Encode(const Config& config, TensorMap batch, const Executor::Options& options) const {
  // Stored tokens count from 1, since a row of zeros is no sample.
  if (config.has_dalle() && batch.contains("image_embed"))
    batch["image_tokens"] = batch.extract("image_embed").mapped().to(at::kLong) - 1;
  if (clip != nullptr) batch = clip->Encode(std::move(batch), options);
  if (t5 != nullptr) batch = t5->Encode(std::move(batch), options);
  if (vae == nullptr) return batch;
  const at::NoGradGuard no_grad;
  const Vae& model = vae->ForEncoding(options.device, options.precision);
  if (config.decoder().has_latent()) {
    AddLatents(config.decoder(), config.data().image_size(), model, batch);
  } else if (batch.contains("image") && !batch.contains("image_tokens")) {
    batch["image_tokens"] = model.Tokenize(batch["image"]);
  }
  if (batch.contains("prime_image")) batch["prime"] = model.Tokenize(batch["prime_image"]);
  return batch;
}

at::Tensor Encoders::Decode(const Config& config, const at::Tensor& drawn) const {
  if (vae == nullptr) return drawn;
  const at::NoGradGuard no_grad;
  const Vae& model = vae->On(drawn.device());
  return config.has_dalle() ? model.Decode(drawn) : model.DecodeLatent(drawn / config.decoder().latent().scale());
}

}  // namespace dalle2
