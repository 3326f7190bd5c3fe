#include "dalle2/model/prior/prior.h"

#include <cmath>

#include "dalle2/base/status.h"
#include "dalle2/data/batch.h"
#include "dalle2/diffusion/loss.h"
#include "dalle2/nn/layers.h"

namespace dalle2 {
namespace {

absl::Status CheckNetwork(const PriorConfig& config) {
  const PriorNetworkConfig& net = config.net();
  if (!net.has_dim() || !net.has_depth())
    return BadInput("prior.net.dim and prior.net.depth must be set. dim is the length of CLIP's embeddings.");
  if (net.dim() % 2 != 0 && !net.has_num_timesteps())
    return BadInput("prior.net.dim must be even, unless prior.net.num_timesteps is set.");
  if (net.rotary_emb() && std::min(net.dim_head(), 32) % 2 != 0)
    return BadInput("prior.net.dim_head must be even, as prior.net.rotary_emb turns pairs.");
  if (net.has_num_timesteps() && net.num_timesteps() < config.diffusion().timesteps()) {
    return BadInput("prior.net.num_timesteps is ", net.num_timesteps(),
                    ". It must be at least prior.diffusion.timesteps, ", config.diffusion().timesteps(), ".");
  }
  if (net.max_text_len() == 0 && config.condition_on_text_encodings())
    return BadInput("prior.net.max_text_len is 0. Raise it, or set prior.condition_on_text_encodings=false.");
  return absl::OkStatus();
}

absl::Status CheckProcess(const PriorConfig& config) {
  const DiffusionConfig& diffusion = config.diffusion();
  if (diffusion.learned_variance() || diffusion.learned_variance_constrain_frac() || diffusion.has_vb_loss_weight()) {
    return BadInput(
        "a prior does not learn its variance. Leave prior.diffusion.learned_variance and its settings out.");
  }
  if (config.training_clamp_l2norm() && diffusion.prediction() != DiffusionConfig::x_start)
    return BadInput("prior.training_clamp_l2norm needs prior.diffusion.prediction=x_start.");
  const PriorSamplerConfig& sampler = config.sampler();
  if (diffusion.prediction() == DiffusionConfig::flow && sampler.ddim_ends_at_zero())
    return BadInput("prior.sampler.ddim_ends_at_zero is not for flow matching. Leave it out.");
  for (const int steps : sampler.validation_steps()) {
    if (std::max(steps, sampler.steps()) <= diffusion.timesteps()) continue;
    return BadInput("prior.sampler.steps and validation_steps must be at most prior.diffusion.timesteps, ",
                    diffusion.timesteps(), ".");
  }
  if (sampler.solver() == SamplerConfig::dpm_solver && sampler.has_ddim_eta() && sampler.ddim_eta() != 0)
    return BadInput("dpm_solver adds no noise, so prior.sampler.ddim_eta has no meaning for it. Set it to 0.");
  const bool can_drop_image = !config.net().mask_text();
  if (!can_drop_image && config.image_cond_drop_prob() > 0)
    return BadInput("prior.image_cond_drop_prob does not go with prior.net.mask_text. Set it to 0.");
  if (sampler.cond_scale() != 1 &&
      (config.text_cond_drop_prob() == 0 || (can_drop_image && config.image_cond_drop_prob() == 0))) {
    return BadInput("prior.sampler.cond_scale is ", sampler.cond_scale(),
                    ", but guidance needs a prior that is trained with prior.text_cond_drop_prob and "
                    "prior.image_cond_drop_prob above 0. Set it to 1.");
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<std::unique_ptr<Prior>> Prior::Create(PriorConfig config, at::Device device) {
  RETURN_IF_ERROR(CheckNetwork(config));
  DiffusionConfig& diffusion = *config.mutable_diffusion();
  if (!diffusion.has_prediction()) diffusion.set_prediction(DiffusionConfig::x_start);
  if (!diffusion.has_learned_variance()) diffusion.set_learned_variance(false);
  if (!config.has_image_embed_scale()) config.set_image_embed_scale(std::sqrt(config.net().dim()));
  PriorSamplerConfig& sampler = *config.mutable_sampler();
  if (!sampler.has_clip_estimates()) sampler.set_clip_estimates(diffusion.prediction() == DiffusionConfig::noise);
  if (sampler.validation_steps().empty())
    sampler.add_validation_steps(sampler.has_steps() ? sampler.steps() : std::min(64, diffusion.timesteps()));
  RETURN_IF_ERROR(CheckProcess(config));
  absl::StatusOr<DiffusionProcess> process = DiffusionProcess::Create(diffusion, device);
  if (!process.ok()) return BadInput("prior.diffusion.", process.status().message());
  return std::unique_ptr<Prior>(new Prior(std::move(config), *std::move(process)));
}

at::Tensor Prior::Stored(const at::Tensor& embed) const {
  return config_.normalize_embeds() ? L2Normalize(embed) : embed;
}

at::Tensor Prior::ToScale(const at::Tensor& embed) const { return L2Normalize(embed) * config_.image_embed_scale(); }

TensorMap Prior::Conditions(const TensorMap& batch, const at::Tensor& keep_image, const at::Tensor& keep_text) const {
  TensorMap inputs = {
      {"text_embed", Stored(batch.at(keys::kTextEmbed))}, {"keep_image", keep_image}, {"keep_text", keep_text}};
  if (config_.condition_on_text_encodings()) inputs["text_encodings"] = batch.at(keys::kTextEncodings);
  return inputs;
}

Objective::Example Prior::Prepare(const TensorMap& batch, const Rng& rng, int64_t step, const InferFn& infer) const {
  return PrepareWith(batch,
                     {.time = process_.SampleTimesteps(rng.Fork("time")),
                      .noise = rng.Fork("noise").Normal({config_.net().dim()}),
                      .keep_image = rng.Fork("keep_image").Bernoulli(1 - config_.image_cond_drop_prob()),
                      .keep_text = rng.Fork("keep_text").Bernoulli(1 - config_.text_cond_drop_prob()),
                      .self_condition = rng.Fork("self_condition").Fork(step).SharedCoin(0.5)},
                     infer);
}

Objective::Example Prior::PrepareWith(const TensorMap& batch, const RandomInputs& random, const InferFn& infer) const {
  const at::Tensor x0 = Stored(batch.at(keys::kImageEmbed)) * config_.image_embed_scale();
  const NoiseLevel level = process_.Level(random.time, x0);
  const at::Tensor noisy = level.AddNoise(x0, random.noise);
  Example example = {Conditions(batch, random.keep_image, random.keep_text),
                     {{"x0", x0}, {"time", random.time}, {"noise", random.noise}},
                     (random.time + 0.5) / config_.diffusion().timesteps()};
  example.inputs.insert({{"noisy", noisy}, {"time", random.time}});
  if (!config_.net().self_cond()) return example;
  example.inputs["self_cond"] = at::zeros_like(noisy);
  if (random.self_condition) {
    // What the sampler will feed back: the estimate of x_0, made with all conditions.
    TensorMap inputs = example.inputs;
    inputs["keep_image"] = inputs["keep_text"] = at::ones_like(random.keep_text);
    const at::Tensor estimate = level.EstimateX0(noisy, infer(inputs).at("output"));
    example.inputs["self_cond"] =
        config_.diffusion().prediction() == DiffusionConfig::noise ? estimate.clamp(-1, 1) : estimate;
  }
  return example;
}

at::Tensor Prior::Loss(const TensorMap& outputs, const TensorMap& targets) const {
  const at::Tensor output = outputs.at("output").to(at::kFloat);
  return DiffusionLoss(process_, config_.training_clamp_l2norm() ? ToScale(output) : output,
                       {.x0 = targets.at("x0"), .t = targets.at("time"), .noise = targets.at("noise")});
}

at::Tensor Prior::Predict(const TensorMap& batch, const PriorSamplerConfig& sampler, const Rng& rng,
                          const InferFn& infer) const {
  const auto noise = [&](std::string_view purpose, int64_t index) {
    return rng.Fork(purpose).Fork(index).Normal({sampler.best_of(), config_.net().dim()}).flatten(0, 1);
  };
  return PredictWith(batch, sampler,
                     batch.contains(keys::kInitNoise) ? batch.at(keys::kInitNoise).flatten(0, 1) : noise("start", 0),
                     noise, infer);
}

at::Tensor Prior::PredictWith(const TensorMap& batch, const PriorSamplerConfig& sampler, at::Tensor start,
                              const NoiseSource& noise, const InferFn& infer) const {
  const int64_t best_of = sampler.best_of();
  const at::Tensor& text = batch.at(keys::kTextEmbed);
  const at::Tensor keep = at::ones({text.size(0)}, text.options().dtype(at::kBool));
  const auto repeated = [&](const TensorMap& prompt, const at::Tensor& kept) {
    TensorMap inputs = Conditions(prompt, kept, kept);
    for (auto& [name, value] : inputs) value = at::stack(Tensors(best_of, value), 1).flatten(0, 1);
    return inputs;
  };
  if (sampler.init_image_embed_l2norm()) start = ToScale(start);
  const double scale = config_.image_embed_scale();
  const TensorMap negative = NegativeOf(batch);
  const TensorMap dropped = negative.empty() ? repeated(batch, ~keep) : repeated(negative, keep);
  const Denoiser denoiser =
      GuidedDenoiser(infer, repeated(batch, keep), dropped, sampler.cond_scale(), config_.net().self_cond());
  const at::Tensor x = SampleLoop(PriorSampler(sampler, process_, scale), denoiser, start, noise);
  const at::Tensor candidates =
      (sampler.sampling_final_clamp_l2norm() ? L2Normalize(x) : x / scale).unflatten(0, {-1, best_of});
  const at::Tensor best = Cosine(candidates, text.unsqueeze(1)).argmax(1).view({-1, 1, 1});
  return candidates.gather(1, best.expand({-1, 1, x.size(1)})).squeeze(1);
}

}  // namespace dalle2
