#include "dalle2/compat/shared_json.h"

#include "dalle2/compat/clip_files.h"

namespace dalle2 {
namespace {

// Starting from scratch in silence would waste the user's run.
void TranslateLoad(JsonSection load, const std::string& source_key) {
  if (!load.Take(source_key).is_null() && !load.Bool("only_auto_resume", load.Take("only_auto_resume"), false)) {
    load.Refuse(source_key,
                "names a Python checkpoint. Set it to null. To go on from that checkpoint, first put it into the "
                "output folder with `convert import`.");
  }
}

void TranslateLog(JsonSection& log, const std::string& type_key, Config& config) {
  const Json& type = log.Take(type_key);
  if (!type.is_null() && type != "console" && type != "wandb") log.Refuse(type_key, "must be console or wandb.");
  if (type == "wandb") config.mutable_tracker()->mutable_wandb();
  for (const auto& [key, ours] : {std::pair{"wandb_entity", "entity"},
                                  {"wandb_project", "project"},
                                  {"wandb_run_id", "id"},
                                  {"wandb_run_name", "name"}}) {
    if (type != "wandb") {
      log.NoEffect(key, absl::StrCat(type_key, " is not wandb."));
    } else if (log.Take(key) != "") {  // NOLINT(readability-container-size-empty): no JSON string is empty().
      log.Map(key, absl::StrCat("tracker.wandb.", ours));
    }
  }
  for (const auto* key : {"resume", "auto_resume", "wandb_resume"})
    log.NoEffect(key, "a run that resumes always goes on with its W&B run.");
  log.NoEffect("verbose", "the console always shows the progress.");
}

}  // namespace

void TranslateClip(JsonSection& model, Config& config) {
  model.NoEffect("clip_adapter_overrides", "it is for x-clip and CoCa.");
  if (model.Take("clip").is_null()) return;
  JsonSection clip = model.Section("clip");
  const Json& make = clip.Take("make");
  config.mutable_encoder()->set_clip("ViT-L/14");
  clip.Map("model", "encoder.clip");
  if (make == "open_clip" && !HubModelOf(config.encoder().clip()).empty()) {
    clip.Note("model",
              absl::StrCat("means ", HubModelOf(config.encoder().clip()),
                           ". Python takes the last weights that its open_clip lists. encoder.clip names others."));
  } else if (!make.is_null() && make != "openai" && make != "open_clip") {
    clip.Refuse("make",
                "must be openai or open_clip. For a CLIP of your own, train one here, or store its embeddings and "
                "remove this section.");
  }
  clip.NoEffect("base_model_kwargs", "it is for x-clip and CoCa.");
  clip.Finish();
}

void TranslateSplits(JsonSection& data) {
  JsonSection splits = data.Section("splits");
  splits.MapTheRest(*DataConfig::Splits::descriptor(), "data.splits.");
  splits.Finish();
}

void TranslateOptimizer(JsonSection& train, size_t stage, Config& config) {
  train.Map("epochs", "train.epochs");
  train.MapAt("wd", stage, "optimizer.weight_decay");
  train.MapAt("cosine_decay_max_steps", stage, "optimizer.cosine_decay_steps");
  for (const std::string key : {"lr", "eps", "warmup_steps", "max_grad_norm"})
    train.MapAt(key, stage, "optimizer." + key);
  if (train.object().contains("max_grad_norm") && train.Take("max_grad_norm").is_null())
    config.mutable_optimizer()->set_max_grad_norm(0);
  train.Map("use_ema", "ema.enabled");
  for (const std::string key : {"beta", "update_every", "update_after_step", "inv_gamma", "power"})
    train.Map("ema_" + key, "ema." + key);
  if (train.Bool("amp", train.Take("amp"), false)) config.mutable_train()->set_precision(TrainConfig::amp);
}

void TranslateTracker(JsonSection& root, Config& config) {
  TranslateLoad(root.Section("load"), "source");
  JsonSection tracker = root.Section("tracker");
  TranslateLoad(tracker.Section("load"), "load_from");
  for (const auto* key : {"data_path", "overwrite_data_path"})
    tracker.NoEffect(key, "everything goes into --output_dir.");
  // Older releases had these at the top.
  TranslateLog(tracker, "tracker_type", config);
  JsonSection log = tracker.Section("log");
  TranslateLog(log, "log_type", config);
  log.Finish();
  const Json& save = tracker.Take("save");
  for (const Json& one : save.is_array() ? save : Json::array({save})) {
    const Json place = one.is_object() ? one.value("save_to", Json("local")) : Json();
    if (place == "wandb") {
      config.mutable_tracker()->mutable_wandb()->set_upload_checkpoints(true);
      if (one.size() > 1)
        tracker.Note("save", "uploads each new checkpoint to the run's own W&B run. Its other keys have no effect.");
    } else if (!one.is_null()) {
      tracker.Note(
          "save",
          absl::StrCat("to ", place.dump(),
                       " has no effect: checkpoints go into --output_dir, and to W&B or checkpoint.mirror_url."));
    }
  }
  tracker.Finish();
}

}  // namespace dalle2
