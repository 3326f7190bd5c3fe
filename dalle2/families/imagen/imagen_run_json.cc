#include "dalle2/families/imagen/imagen_run_json.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "dalle2/io/file.h"

namespace dalle2 {
namespace {

bool IsOn(JsonSection& section, const std::string& key, bool absent) {
  return section.Bool(key, section.Take(key), absent);
}

void RefuseUnlessOff(JsonSection& section, const std::string& key, std::string_view why) {
  if (const Json& value = section.Take(key); !value.is_null() && value != 0 && value != false)
    section.Refuse(key, absl::StrCat("is set, and ", why));
}

// ImagenTrainer gives torch.optim.Adam every key that it does not know.
void TranslateAdam(JsonSection& trainer, const CascadePlace& place, Config& config) {
  config.mutable_optimizer()->set_weight_decay(0);
  config.mutable_optimizer()->set_max_grad_norm(0);
  for (const std::string key : {"lr", "eps", "warmup_steps"}) MapForStage(trainer, key, place, "optimizer." + key);
  MapForStage(trainer, "cosine_decay_max_steps", place, "optimizer.cosine_decay_steps");
  for (const std::string key : {"beta1", "beta2", "max_grad_norm"}) trainer.Map(key, "optimizer." + key);
  trainer.NoEffect("group_wd_params", "it has none in Python either.");
  for (const auto* key : {"foreach", "fused"}) trainer.NoEffect(key, "Adam is always fused here.");
  RefuseUnlessOff(trainer, "weight_decay",
                  "Python adds it to the gradient, whereas AdamW decouples it. Remove it, and give "
                  "optimizer.weight_decay.");
  for (const auto* key : {"amsgrad", "use_lion"}) RefuseUnlessOff(trainer, key, "there is only Adam here. Remove it.");
}

// ImagenTrainer gives ema-pytorch every key that starts with ema_.
void TranslateEma(JsonSection& trainer, Config& config) {
  config.mutable_ema()->set_beta(0.9999);
  trainer.Map("use_ema", "ema.enabled");
  for (const std::string key : {"beta", "update_every", "update_after_step", "inv_gamma", "power"})
    trainer.Map("ema_" + key, "ema." + key);
  RefuseUnlessOff(trainer, "ema_min_value", "the EMA's decay has no lower bound here. Remove it.");
}

// ImagenTrainer gives Accelerate every key that starts with accelerate_.
void TranslatePrecision(JsonSection& trainer, Config& config) {
  if (IsOn(trainer, "fp16", false)) config.mutable_train()->set_precision(TrainConfig::fp16);
  for (const std::string key : {"precision", "accelerate_mixed_precision"}) {
    const Json& precision = trainer.Take(key);
    trainer.Set(key, precision == "no" ? Json("fp32") : precision, "train.precision");
  }
  if (IsOn(trainer, "accelerate_cpu", false)) config.mutable_train()->set_device(TrainConfig::cpu);
  for (const auto& [key, value] : trainer.object().items()) {
    if (key.starts_with("accelerate_") && key != "accelerate_mixed_precision" && key != "accelerate_cpu")
      trainer.NoEffect(key, "dalle2 does not use Accelerate.");
  }
}

void TranslateSplits(JsonSection& trainer, Config& config) {
  DataConfig::Splits& splits = *config.mutable_data()->mutable_splits();
  splits.set_val(0);
  splits.set_test(0);
  if (IsOn(trainer, "split_valid_from_train", false)) {
    splits.set_val(0.025);
    trainer.Map("split_valid_fraction", "data.splits.val");
  } else {
    trainer.NoEffect("split_valid_fraction", "split_valid_from_train is not set.");
  }
  splits.set_train(1 - splits.val());
  trainer.NoEffect("split_random_seed", "a hash of each sample's name decides its split.");
}

void TranslateLoader(JsonSection loader, bool split_batches, Config& config) {
  if (loader.Take("batch_size").is_null()) loader.Refuse("batch_size", "is missing. Give the samples of one step.");
  loader.Map("batch_size", split_batches ? "train.global_batch_size" : "train.batch_size_per_rank");
  config.mutable_data()->set_shuffle(IsOn(loader, "shuffle", false));
  if (loader.Integer("num_workers", loader.Take("num_workers"), 0) > 0) loader.Map("num_workers", "data.threads");
  loader.Map("prefetch_factor", "data.prefetch");
  loader.NoEffect("drop_last", "every batch is full, and may span two epochs.");
  for (const auto* key : {"pin_memory", "persistent_workers", "timeout"})
    loader.NoEffect(key, "it is for PyTorch's DataLoader.");
  loader.Finish();
}

void TranslateDataset(JsonSection& root, Config& config) {
  DataConfig& data = *config.mutable_data();
  root.Map("dataset_name", "data.url");
  // As in `datasets`, a name is a folder if there is one.
  if (data.has_url() && !IsFolder(data.url()) && !Path(data.url()).is_absolute() &&
      data.url().find(':') == std::string::npos)
    data.set_url("hf://datasets/" + data.url());
  if (!root.Take("url_label").is_null()) {
    root.Note("url_label",
              "has no effect: dalle2 does not download an image for each row. Download them once with img2dataset, "
              "giving it url_label and text_label as --url_col and --caption_col, and set data.url to its output.");
    root.Take("text_label");
    root.NoEffect("image_label", "url_label is set, as in Python.");
    return;
  }
  // A folder of images has the columns `image` and `text` in `datasets`, and shards have their members' extensions.
  if (root.Take("image_label") != "image") root.Map("image_label", "data.picture_extension");
  const Json& text = root.Take("text_label");
  if (!config.imagen().unet().cond_on_text()) return root.NoEffect("text_label", "condition_on_text is false.");
  root.Map("text_label", text == "txt" ? "data.captions.extension" : "data.captions.column");
}

void MapInterval(JsonSection& root, const std::string& key, const std::string& field) {
  if (root.Take(key).is_null()) return;
  root.Map(key, field);
  root.Note(key, "counts steps here, and epochs in Python.");
}

void TranslateSaving(JsonSection& root, JsonSection& trainer, Config& config) {
  for (JsonSection* section : {&root, &trainer}) {
    section->NoEffect("checkpoint_path",
                      "checkpoints go into --output_dir. To go on from Python's, first put it there with `convert "
                      "import`.");
  }
  for (const auto* key : {"checkpoint_fs", "fs_kwargs"})
    trainer.NoEffect(key, "checkpoint.mirror_url copies checkpoints to S3.");
  if (!trainer.Take("imagen_checkpoint_path").is_null())
    trainer.Refuse("imagen_checkpoint_path", "names a Python checkpoint. Remove it, and use `convert import`.");
  if (trainer.Take("checkpoint_every").is_null()) {
    MapInterval(root, "save_at_every", "checkpoint.every_steps");
  } else {
    trainer.Map("checkpoint_every", "checkpoint.every_steps");
    root.NoEffect("save_at_every", "trainer.checkpoint_every says when to save.");
    config.mutable_checkpoint()->set_keep_last(20);
  }
  trainer.Map("max_checkpoints_keep", "checkpoint.keep_last");
}

void TranslateWatching(JsonSection& root, Config& config) {
  if (config.data().splits().val() > 0) {
    MapInterval(root, "validate_at_every", "validation.every_steps");
  } else {
    root.NoEffect("validate_at_every", "trainer.split_valid_from_train holds no samples out, as in Python.");
    config.mutable_validation()->set_samples(0);
    config.mutable_grid()->set_pictures(0);
  }
  MapInterval(root, "sample_at_every", "grid.every_steps");
  const Json& texts = root.Take("sample_texts");
  if (texts.is_null()) return;
  if (!texts.is_array() || !std::ranges::all_of(texts, &Json::is_string))
    return root.Refuse("sample_texts", "must be a list of strings.");
  if (!config.imagen().unet().cond_on_text()) return root.NoEffect("sample_texts", "condition_on_text is false.");
  for (const Json& text : texts) config.mutable_grid()->add_prompts(text.get<std::string>());
}

// ImagenTrainer makes its constant schedule after the warm-up has already lowered the rate for step 1.
void NoteWarmUp(JsonSection& trainer, const OptimizerConfig& optimizer) {
  if (optimizer.warmup_steps() <= 1 || optimizer.cosine_decay_steps() > 0) return;
  trainer.Note("warmup_steps",
               absl::StrCat("ends at lr here. With no cosine decay, Python's ends at lr / warmup_steps, as "
                            "optimizer.lr=",
                            optimizer.lr() / static_cast<double>(optimizer.warmup_steps()), " does."));
}

}  // namespace

void MapForStage(JsonSection& section, const std::string& key, const CascadePlace& place, const std::string& field) {
  if (const Json& value = section.Take(key); value.is_array() && value.size() > place.count)
    section.Refuse(key, absl::StrCat("has ", value.size(), " values for ", place.count, " U-Nets. Give one for each."));
  section.MapAt(key, place.index, field);
}

bool IsChosenToTrain(JsonSection& section, const CascadePlace& place) {
  const std::string key = "only_train_unet_number";
  const auto own = static_cast<int64_t>(place.index) + 1;
  const int64_t chosen = section.Integer(key, section.Take(key), own);
  if (chosen < 1 || std::cmp_greater(chosen, place.count))
    section.Refuse(key, absl::StrCat("must be from 1 to ", place.count, "."));
  return chosen == own;
}

bool TranslateImagenRun(JsonSection& root, const CascadePlace& place, Config& config) {
  JsonSection trainer = root.Section("trainer");
  TranslateAdam(trainer, place, config);
  TranslateEma(trainer, config);
  TranslatePrecision(trainer, config);
  TranslateSplits(trainer, config);
  TranslateSaving(root, trainer, config);
  TranslateDataset(root, config);
  TranslateWatching(root, config);
  // The default of `imagen train --epoches`.
  config.mutable_train()->set_epochs(50);
  const bool split_batches = IsOn(trainer, "split_batches", true);
  if (root.Take("dataset").is_null()) {
    // Such a config describes a model that is to be imported, and its file has the learning rate that Python used.
    config.mutable_train()->set_batch_size_per_rank(kBatchWithoutDataset);
  } else {
    TranslateLoader(root.Section("dataset"), split_batches, config);
    NoteWarmUp(trainer, config.optimizer());
    config.mutable_train()->set_micro_batch_size(1);
    if (root.Take("max_batch_size").is_null())
      root.Note("max_batch_size", "is 1 by default, as in Python. A larger one is faster, if it fits in memory.");
  }
  root.Map("max_batch_size", "train.micro_batch_size");
  trainer.NoEffect("verbose", "the console always shows the progress.");
  trainer.NoEffect("dl_tuple_output_keywords_names", "the loader gives images and captions.");
  const bool trained = IsChosenToTrain(trainer, place);
  trainer.Finish();
  return trained;
}

}  // namespace dalle2
