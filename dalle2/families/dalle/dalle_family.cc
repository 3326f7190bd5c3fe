#include "dalle2/families/dalle/dalle_family.h"

#include "dalle2/base/status.h"
#include "dalle2/data/batch.h"
#include "dalle2/data/collection.h"
#include "dalle2/families/dalle/dalle_format.h"
#include "dalle2/model/dalle/dalle.h"
#include "dalle2/model/dalle/transformer.h"
#include "dalle2/text/clip_tokenizer.h"

namespace dalle2 {
namespace {

// `embed` stores an image's tokens where it would store a CLIP's embedding.
bool HasStoredTokens(const DataConfig& data) {
  return std::ranges::any_of(SourcesOf(data),
                             [](const DataConfig::Source& source) { return !source.image_embeddings_url().empty(); });
}

}  // namespace

ModelInputs DalleFamily::Inputs() const {
  const DalleConfig& dalle = config().dalle();
  const int64_t tokens = int64_t{dalle.image_fmap_size()} * dalle.image_fmap_size();
  return {.sample = {.image_embed_dim = HasStoredTokens(config().data()) ? tokens : 0,
                     .embed_is_tokens = true,
                     .context_length = dalle.text_seq_len(),
                     .tokenizer = &ClipTokenizer::Bare(),
                     .always_tokens = true},
          .vae = true,
          .tokenizer = true};
}

absl::StatusOr<Task> DalleFamily::MakeModel(at::Device /*device*/) const {
  ASSIGN_OR_RETURN(const DalleConfig resolved, ResolveDalle(config().dalle()));
  if (!config().data().has_image_size())
    return BadInput("data.image_size is not set. Give the images' side in pixels.");
  if (HasStoredTokens(config().data()) && (config().data().has_random_crop() || config().data().flip()))
    return BadInput(
        "stored tokens cannot be cropped or flipped. Clear data.random_crop and data.flip, or "
        "data.image_embeddings_url.");
  const auto dalle = std::make_shared<Dalle>(resolved);
  Task task = {.config = config(), .network = BuildDalle(resolved), .objective = dalle};
  *task.config.mutable_dalle() = resolved;
  task.blank_batch = [resolved](int64_t samples) {
    return TensorMap{
        {"tokens", at::zeros({samples, resolved.text_seq_len()}, at::kLong)},
        {"image_tokens",
         at::zeros({samples, int64_t{resolved.image_fmap_size()} * resolved.image_fmap_size()}, at::kLong)}};
  };
  task.generate = [dalle](const TensorMap& batch, const Rng& rng, const InferFn& infer) {
    return dalle->Generate(batch, rng, infer);
  };
  return task;
}

absl::Status DalleFamily::CheckVae(const Vae::Shape& shape) const {
  const DalleConfig& dalle = config().dalle();
  const int64_t size = config().data().image_size();
  const int64_t side = size / shape.stride;
  if (dalle.image_fmap_size() != side) {
    return BadInput("the VAE makes ", side, " by ", side, " tokens of an image of ", size,
                    " pixels, and the model takes ", dalle.image_fmap_size(), " by ", dalle.image_fmap_size(),
                    ". Set dalle.image_fmap_size=", side,
                    ", or data.image_size=", dalle.image_fmap_size() * shape.stride, ".");
  }
  if (dalle.num_image_tokens() == shape.tokens) return absl::OkStatus();
  return BadInput("the VAE has ", shape.tokens, " tokens, and the model has ", dalle.num_image_tokens(),
                  ". Set dalle.num_image_tokens=", shape.tokens, ".");
}

absl::Status DalleFamily::CheckTokenizer(const Tokenizer& tokenizer) const {
  const int64_t room = config().dalle().num_text_tokens();
  if (tokenizer.vocab_size() <= room) return absl::OkStatus();
  return BadInput("the tokenizer has ", tokenizer.vocab_size(), " tokens, and the model has room for ", room,
                  ". Name the model's own tokenizer with encoder.tokenizer. For a new model, set dalle.num_text_tokens "
                  "to the first.");
}

void DalleFamily::Encode(const Vae& vae, TensorMap& batch) const {
  Family::Encode(vae, batch);
  if (batch.contains(keys::kPrimeImage)) batch[keys::kPrimeTokens] = vae.Tokenize(batch[keys::kPrimeImage]);
}

SamplingTraits DalleFamily::Traits() const {
  return {.can_be_guided = config().dalle().null_cond_prob() > 0,
          .cond_scale = config().dalle().sampler().cond_scale(),
          .clip_candidates = config().dalle().sampler().best_of()};
}

absl::StatusOr<Generator> DalleFamily::MakeGenerator(at::Device /*device*/, const SampleOptions& /*options*/) const {
  ASSIGN_OR_RETURN(const DalleConfig resolved, ResolveDalle(config().dalle()));
  return Generator{BuildDalle(resolved), std::bind_front(&Dalle::Generate, Dalle(resolved))};
}

const PythonFormat& DalleFamily::Python() const {
  static const DalleFormat format;
  return format;
}

}  // namespace dalle2
