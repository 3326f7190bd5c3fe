#include "dalle2/families/prior/prior_json.h"

#include "dalle2/base/status.h"
#include "dalle2/compat/shared_json.h"

namespace dalle2 {
namespace {

void TranslatePrediction(JsonSection& prior, Config& config) {
  const bool x_start = prior.Bool("predict_x_start", prior.Take("predict_x_start"), true);
  const bool v = prior.Bool("predict_v", prior.Take("predict_v"), false);
  DiffusionConfig& diffusion = *config.mutable_prior()->mutable_diffusion();
  if (!x_start) diffusion.set_prediction(DiffusionConfig::noise);
  if (v) diffusion.set_prediction(DiffusionConfig::v);
  if (v && !x_start) config.mutable_prior()->mutable_sampler()->set_clip_estimates(true);
  prior.Map("init_image_embed_l2norm", "prior.sampler.init_image_embed_l2norm");
  for (const std::string key : {"sampling_clamp_l2norm", "sampling_final_clamp_l2norm", "training_clamp_l2norm"}) {
    if (x_start) {
      prior.Map(key, (key.starts_with("sampling") ? "prior.sampler." : "prior.") + key);
    } else {
      prior.NoEffect(key, "it needs predict_x_start, as in Python.");
    }
  }
}

void TranslatePrior(JsonSection prior, Config& config) {
  config.mutable_prior()->set_normalize_embeds(false);  // So that weights mean the same in both programs.
  JsonSection net = prior.Section("net");
  net.NoEffect("attend_all_text_encodings", "only 0.22.3 had it, and there any padding gave NaN.");
  net.MapTheRest(*PriorNetworkConfig::descriptor(), "prior.net.");
  net.Finish();
  TranslateClip(prior, config);
  const int dim = config.prior().net().dim();
  if (prior.Integer("image_embed_dim", prior.Take("image_embed_dim"), dim) != dim)
    prior.Refuse("image_embed_dim", "must equal prior.net.dim.");
  for (const auto* key : {"image_size", "image_channels"})
    prior.NoEffect(key, "a prior sees embeddings, and CLIP has a size of its own.");
  for (const std::string key : {"timesteps", "loss_type", "beta_schedule"}) prior.Map(key, "prior.diffusion." + key);
  prior.Map("sample_timesteps", "prior.sampler.steps");
  for (const std::string key : {"text_cond_drop_prob", "image_cond_drop_prob"}) {
    prior.Map("cond_drop_prob", "prior." + key);
    prior.Map(key, "prior." + key);
  }
  for (const std::string key : {"condition_on_text_encodings", "image_embed_scale"}) prior.Map(key, "prior." + key);
  TranslatePrediction(prior, config);
  prior.Finish();
}

void TranslateData(JsonSection data, Config& config) {
  data.Map("image_url", "data.url");
  // Without text encodings, Python finds the text's embeddings there.
  data.Map("meta_url", config.prior().condition_on_text_encodings() ? "data.metadata_url" : "data.text_embeddings_url");
  config.mutable_train()->set_batch_size_per_rank(64);  // The default before 1.0.1.
  data.Map("batch_size", "train.batch_size_per_rank");
  data.Map("num_data_points", "data.max_rows");
  config.mutable_validation()->set_every_seconds(3600);
  data.Map("eval_every_seconds", "validation.every_seconds");
  TranslateSplits(data);
  data.Finish();
}

void TranslateTrain(JsonSection train, Config& config) {
  // Python's defaults, where ours differ.
  config.mutable_train()->set_epochs(1);
  config.mutable_optimizer()->set_lr(1.1e-4);
  config.mutable_optimizer()->set_weight_decay(6.02e-2);
  config.mutable_optimizer()->set_eps(1e-6);
  config.mutable_ema()->set_beta(0.99);
  config.mutable_checkpoint()->set_every_seconds(3600);

  TranslateOptimizer(train, 0, config);
  train.Map("save_every_seconds", "checkpoint.every_seconds");
  train.Map("save_every", "checkpoint.every_steps");  // Older releases counted steps.
  train.Map("eval_timesteps", "prior.sampler.validation_steps");
  train.Map("random_seed", "seed");
  for (const auto* key : {"best_validation_loss", "current_epoch", "num_samples_seen"})
    train.NoEffect(key, "a run's progress is in its checkpoints.");
  train.Finish();
}

}  // namespace

absl::StatusOr<Config> TranslatePriorJson(const Json& json, std::vector<std::string>& notes) {
  Translation out;
  JsonSection root(json, "", out);
  TranslatePrior(root.Section("prior"), out.config);
  TranslateData(root.Section("data"), out.config);
  TranslateTrain(root.Section("train"), out.config);
  TranslateTracker(root, out.config);
  root.Finish();
  RETURN_IF_ERROR(out.status);
  notes.insert(notes.end(), out.notes.begin(), out.notes.end());
  return out.config;
}

}  // namespace dalle2
