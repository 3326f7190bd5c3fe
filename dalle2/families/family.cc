#include "dalle2/families/family.h"

#include "dalle2/base/status.h"
#include "dalle2/data/batch.h"
#include "dalle2/families/python_format.h"

namespace dalle2 {

std::string Family::name() const {
  const auto* section =
      Config::GetReflection()->GetOneofFieldDescriptor(config_, Config::descriptor()->FindOneofByName("model"));
  return section == nullptr ? "" : std::string(section->name());
}

void Family::Encode(const Vae& vae, TensorMap& batch) const {
  const ModelInputs inputs = Inputs();
  if (inputs.sample.latent_channels == 0) {
    if (batch.contains(keys::kImage)) batch[keys::kImageTokens] = vae.Tokenize(batch[keys::kImage]);
    return;
  }
  const double scale = inputs.latent_scale;
  if (batch.contains(keys::kStartImage)) batch[keys::kStartLatent] = vae.Latent(batch[keys::kStartImage]) * scale;
  if (!batch.contains(keys::kImage)) return;
  const Vae::Posterior posterior = vae.PosteriorOf(batch[keys::kImage]);
  batch[keys::kLatent] = posterior.mean * scale;
  if (posterior.deviation.defined()) batch[keys::kLatentStd] = posterior.deviation * scale;
}

at::Tensor Family::Decode(const Vae& vae, const at::Tensor& generated) const {
  const ModelInputs inputs = Inputs();
  return inputs.sample.latent_channels == 0 ? vae.Decode(generated) : vae.DecodeLatent(generated / inputs.latent_scale);
}

absl::StatusOr<Generator> Family::MakeGenerator(at::Device /*device*/, const SampleOptions& /*options*/) const {
  return BadInput("this model generates nothing. Give --checkpoint one that does.");
}

const PythonFormat& Family::Python() const {
  static const PythonFormat none;
  return none;
}

TensorMap BlankBatch(const SampleSpec& spec, int64_t size, int64_t samples) {
  TensorMap batch;
  const auto add = [&](const char* name, at::IntArrayRef shape) {
    if (c10::multiply_integers(shape) > 0) batch[name] = at::zeros(shape);
  };
  add(keys::kImage, {samples, spec.channels, size, size});
  if (spec.latent_channels > 0)
    add(keys::kLatent, {samples, spec.latent_channels, size / spec.latent_stride, size / spec.latent_stride});
  add(keys::kImageEmbed, {samples, spec.image_embed_dim});
  add(keys::kTextEmbed, {samples, spec.text_embed_dim});
  add(keys::kTextEncodings, {samples, ClipConfig::Text().context_length(), spec.text_encoding_dim});
  if (spec.empty_text_encoding) add(keys::kEmptyTextEncoding, {samples, 1, spec.text_encoding_dim});
  if (spec.always_tokens) batch[keys::kTokens] = at::zeros({samples, spec.context_length}, at::kLong);
  return batch;
}

EncoderConfig EncodersInUse(const Family& family) {
  const ModelInputs inputs = family.Inputs();
  EncoderConfig used = family.config().encoder();
  if (!inputs.clip) used.clear_clip();
  if (!inputs.t5) used.clear_t5();
  if (!inputs.vae) used.clear_vae();
  if (!inputs.tokenizer) used.clear_tokenizer();
  return used;
}

}  // namespace dalle2
