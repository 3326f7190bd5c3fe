#include "dalle2/families/prior/prior_family.h"

#include "absl/strings/strip.h"
#include "dalle2/base/status.h"
#include "dalle2/data/batch.h"
#include "dalle2/families/prior/prior_format.h"
#include "dalle2/model/prior/network.h"
#include "dalle2/model/prior/prior.h"
#include "dalle2/nn/layers.h"

namespace dalle2 {
namespace {

// With several numbers of steps, each one's values end in _STEPS.
TensorMap PredictForValidation(const Prior& prior, const TensorMap& batch, const Rng& rng, const InferFn& infer) {
  TensorMap values = {{"image", batch.at(keys::kImageEmbed)}, {"caption", batch.at(keys::kTextEmbed)}};
  PriorSamplerConfig sampler = prior.config().sampler();
  sampler.set_best_of(1);
  for (const int steps : sampler.validation_steps()) {
    sampler.set_steps(steps);
    values[sampler.validation_steps_size() == 1 ? "predicted" : absl::StrCat("predicted_", steps)] =
        prior.Predict(batch, sampler, rng, infer);
  }
  return values;
}

TensorMap Similarities(const TensorMap& values) {
  const at::Tensor& caption = values.at("caption");
  TensorMap scores = {{"caption_to_image", Cosine(caption, values.at("image"))}};
  for (const auto& [name, predicted] : values) {
    std::string_view suffix = name;
    if (!absl::ConsumePrefix(&suffix, "predicted")) continue;
    scores[absl::StrCat("predicted_to_image", suffix)] = Cosine(predicted, values.at("image"));
    scores[absl::StrCat("predicted_to_caption", suffix)] = Cosine(predicted, caption);
    // That of the sample half of them away.
    scores[absl::StrCat("predicted_to_unrelated", suffix)] = Cosine(predicted, caption.roll(caption.size(0) / 2, 0));
  }
  return scores;
}

}  // namespace

ModelInputs PriorFamily::Inputs() const {
  const int64_t dim = config().prior().net().dim();
  return {.sample = {.channels = 0,
                     .image_embed_dim = dim,
                     .text_embed_dim = dim,
                     .text_encoding_dim = config().prior().condition_on_text_encodings() ? dim : 0},
          .clip = true};
}

absl::StatusOr<Task> PriorFamily::MakeModel(at::Device device) const {
  ASSIGN_OR_RETURN(const std::shared_ptr<const Prior> prior, Prior::Create(config().prior(), device));
  if (const DataConfig& data = config().data();
      data.has_random_crop() || data.flip() || data.fit() != DataConfig::crop) {
    return BadInput(
        "CLIP always sees an image's centre, so a prior has no use for data.random_crop, data.flip or data.fit. Leave "
        "them out.");
  }
  Task task = {.config = config(), .network = BuildPriorNetwork(prior->config()), .objective = prior};
  // The sampler's defaults follow its steps, so they stay open.
  *task.config.mutable_prior() = prior->config();
  *task.config.mutable_prior()->mutable_sampler() = config().prior().sampler();
  task.predict = [prior](const TensorMap& batch, const Rng& rng, const InferFn& infer) {
    return PredictForValidation(*prior, batch, rng, infer);
  };
  task.score = Similarities;
  const auto& steps = prior->config().sampler().validation_steps();
  for (const int count : steps) {
    for (const char* name : {"predicted_to_image", "predicted_to_caption"})
      task.score_names[steps.size() == 1 ? name : absl::StrCat(name, "_", count)] = true;
  }
  return task;
}

SamplingTraits PriorFamily::Traits() const {
  return {.role = SamplingTraits::Role::kPrior,
          .is_diffusion = true,
          .can_be_guided = true,
          .cond_scale = config().prior().sampler().cond_scale()};
}

absl::StatusOr<Generator> PriorFamily::MakeGenerator(at::Device device, const SampleOptions& /*options*/) const {
  ASSIGN_OR_RETURN(const std::shared_ptr<const Prior> prior, Prior::Create(config().prior(), device));
  const auto generate = [prior](const TensorMap& batch, const Rng& rng, const InferFn& infer) {
    return prior->Predict(batch, prior->config().sampler(), rng.Fork("prior"), infer);
  };
  return Generator{BuildPriorNetwork(prior->config()), generate};
}

std::vector<int64_t> PriorFamily::NoiseShape(const SampleOptions& /*options*/) const {
  return {config().prior().sampler().best_of(), config().prior().net().dim()};
}

const PythonFormat& PriorFamily::Python() const {
  static const PriorFormat format;
  return format;
}

}  // namespace dalle2
