#include "dalle2/compat/decoder_json.h"

#include <algorithm>

#include "absl/strings/match.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_replace.h"
#include "dalle2/base/status.h"
#include "dalle2/compat/json_section.h"

namespace dalle2 {
namespace {

// The decoder sets these on its first U-Net, whatever the U-Net's own section says.
void NoteIfOverruled(JsonSection& unet, const std::string& key, const Json& actual) {
  if (const Json& value = unet.Take(key); !value.is_null() && value != actual) {
    unet.Note(key, absl::StrCat("has no effect: the decoder makes it ", actual.dump(), ", as in Python."));
  }
}

void TranslateUnet(JsonSection unet, bool unconditional, Config& config) {
  const int channels = config.decoder().unet().channels();
  NoteIfOverruled(unet, "channels", channels);
  NoteIfOverruled(unet, "channels_out", channels * (config.decoder().diffusion().learned_variance() ? 2 : 1));
  NoteIfOverruled(unet, "cond_on_image_embeds", !unconditional);
  NoteIfOverruled(unet, "lowres_cond", false);
  NoteIfOverruled(unet, "lowres_noise_cond", false);
  for (const auto* key : {"image_embed_dim", "cond_on_text_encodings"}) {
    if (unconditional) unet.NoEffect(key, "the decoder is unconditional.");
  }
  for (const auto* key : {"attend_at_middle", "out_dim"}) unet.NoEffect(key, "it has none in Python either.");
  unet.Map("checkpoint_during_training", "parallel.recompute");
  unet.MapTheRest(*UnetConfig::descriptor(), "decoder.unet.");
  if (!unconditional && config.decoder().unet().image_embed_dim() == 0) {
    unet.Refuse("image_embed_dim",
                "is missing. Give the length of the image embeddings, or set decoder.unconditional.");
  }
  unet.Finish();
}

void TranslateDiffusion(JsonSection& decoder, Config& config) {
  for (const std::string key :
       {"timesteps", "loss_type", "learned_variance_constrain_frac", "vb_loss_weight", "p2_loss_weight_k"}) {
    decoder.Map(key, "decoder.diffusion." + key);
  }
  for (const std::string key : {"beta_schedule", "learned_variance", "p2_loss_weight_gamma"}) {
    decoder.MapFirst(key, "decoder.diffusion." + key);
  }
  const auto is_on = [&](const std::string& key) { return decoder.Bool(key, decoder.TakeFirst(key), false); };
  const bool for_latents_only = is_on("predict_x_start_for_latent_diffusion");
  if (is_on("predict_x_start") && !for_latents_only) {
    config.mutable_decoder()->mutable_diffusion()->set_prediction(DiffusionConfig::x_start);
  }
  if (is_on("predict_v")) config.mutable_decoder()->mutable_diffusion()->set_prediction(DiffusionConfig::v);
  decoder.MapFirst("sample_timesteps", "decoder.sampler.steps");
  decoder.Map("ddim_sampling_eta", "decoder.sampler.ddim_eta");
  decoder.Map("use_dynamic_thres", "decoder.sampler.dynamic_thresholding");
  decoder.Map("dynamic_thres_percentile", "decoder.sampler.dynamic_thresholding_percentile");
}

// Returns the number of U-Nets.
size_t TranslateDecoder(JsonSection decoder, Translation& out) {
  out.config.mutable_decoder()->set_normalize_image_embeds(false);  // So that weights mean the same in both programs.
  decoder.Map("channels", "decoder.unet.channels");
  decoder.Map("image_cond_drop_prob", "decoder.image_cond_drop_prob");
  decoder.Map("text_cond_drop_prob", "decoder.text_cond_drop_prob");
  TranslateDiffusion(decoder, out.config);

  const Json& size = decoder.Take("image_size");
  const Json& sizes = decoder.Take("image_sizes");
  if (size.is_null() == sizes.is_null()) decoder.Refuse("image_sizes", "or image_size must be given, and not both.");
  decoder.Set("image_size", size, "data.image_size");
  decoder.Set("image_sizes", sizes.is_array() && !sizes.empty() ? *std::min_element(sizes.begin(), sizes.end()) : sizes,
              "data.image_size");

  const bool unconditional = decoder.Bool("unconditional", decoder.Take("unconditional"), false);
  const Json& unets = decoder.Take("unets");
  if (unets.is_array() && !unets.empty()) {
    TranslateUnet({unets[0], "decoder.unets[0]", out}, unconditional, out.config);
  } else {
    decoder.Refuse("unets", "must be a list of at least one U-Net.");
  }

  for (const auto* key : {"clip", "clip_adapter_overrides"}) {
    decoder.NoEffect(key, "CLIP is not run here yet, so embeddings and text encodings must be stored with the data.");
  }
  for (const auto* key : {"clip_denoised", "clip_x_start"})
    decoder.NoEffect(key, "samples are always clipped, as in Python.");
  for (const auto* key :
       {"random_crop_sizes", "use_noise_for_lowres_cond", "use_blur_for_lowres_cond", "lowres_downsample_first",
        "blur_prob", "blur_sigma", "blur_kernel_size", "lowres_noise_sample_level"}) {
    decoder.NoEffect(key, "it is for upsamplers, and this run trains the first U-Net.");
  }
  if (!decoder.Take("vae").empty())
    decoder.Refuse("vae", "is set, and latent diffusion is not supported yet. Remove it.");
  if (!decoder.Bool("auto_normalize_img", decoder.Take("auto_normalize_img"), true)) {
    decoder.Refuse("auto_normalize_img", "is false, and pictures are always scaled to [-1, 1] here. Remove it.");
  }
  decoder.Finish();
  return unets.size();
}

void TranslateCrop(JsonSection crop, Config& config) {
  config.mutable_data()->mutable_random_crop();
  for (const std::string key : {"scale", "ratio"}) {
    const Json& range = crop.Take(key);
    if (range.is_array() && range.size() == 2) {
      crop.Set(key, range[0], "data.random_crop.min_" + key);
      crop.Set(key, range[1], "data.random_crop.max_" + key);
    } else if (!range.is_null()) {
      crop.Refuse(key, "must be [smallest, largest].");
    }
  }
  const int side = config.data().image_size();
  const Json& size = crop.Take("size");
  if (std::any_of(size.begin(), size.end(), [&](const Json& one) { return crop.Integer("size", one, side) != side; })) {
    crop.Note("size", absl::StrCat("has no effect: the crop is resized straight to the U-Net's ", side, " pixels."));
  }
  for (const auto* key : {"interpolation", "antialias"})
    crop.NoEffect(key, "resizing is always bilinear and antialiased.");
  crop.Finish();
}

void TranslatePreprocessing(JsonSection steps, Config& config) {
  const auto is_on = [&](const std::string& key) {
    return steps.Take(key).is_object() || steps.Bool(key, steps.Take(key), false);
  };
  if (is_on("RandomResizedCrop")) {
    if (steps.Take("RandomResizedCrop").is_object()) {
      TranslateCrop(steps.Section("RandomResizedCrop"), config);
    } else {
      config.mutable_data()->mutable_random_crop();
    }
  }
  if (is_on("RandomHorizontalFlip")) config.mutable_data()->set_flip(true);
  if (const Json& flip = steps.Take("RandomHorizontalFlip");
      flip.is_object() && !flip.empty() && flip != Json{{"p", 0.5}}) {
    steps.Note("RandomHorizontalFlip", "has settings with no effect: half of the pictures are flipped, as in Python.");
  }
  steps.Take("ToTensor");
  steps.Finish();
}

void TranslateShards(JsonSection& data, Config& config) {
  const auto integer = [&](const std::string& key, int64_t absent) {
    return data.Integer(key, data.Take(key), absent);
  };
  constexpr int64_t kNoEnd = 9999999;  // Python's default.
  const int64_t first = integer("start_shard", 0);
  const int64_t last = integer("end_shard", kNoEnd);
  const auto width = static_cast<int>(std::min<int64_t>(integer("shard_width", 6), 18));
  const Json& url = data.Take("webdataset_base_url");
  if (!url.is_string()) return data.Refuse("webdataset_base_url", "must be a path with {} for the shard's number.");
  if (last < first) return data.Refuse("end_shard", "is below start_shard. It is the number of the last shard.");
  const std::string range =
      absl::StrFormat("{%0*d..%s}", width, first, last == kNoEnd ? "" : absl::StrFormat("%0*d", width, last));
  config.mutable_data()->set_url(absl::StrReplaceAll(url.get<std::string>(), {{"{}", range}}));
  if (absl::StrContains(url.get<std::string>(), "{}")) return;
  for (const auto* key : {"start_shard", "end_shard"}) data.NoEffect(key, "webdataset_base_url has no {}.");
}

void TranslateData(JsonSection data, Config& config) {
  TranslateShards(data, config);
  if (!data.Take("embeddings_url").is_null() && !data.Take("img_embeddings_url").is_null()) {
    data.Refuse("embeddings_url", "is the old name of img_embeddings_url. Give only one.");
  }
  data.Map("embeddings_url", "data.image_embeddings_url");
  data.Map("img_embeddings_url", "data.image_embeddings_url");
  data.Map("text_embeddings_url", "data.text_embeddings_url");
  data.Map("index_width", "data.index_width");
  data.Map("shuffle_train", "data.shuffle");
  data.Map("resample_train", "data.resample");
  config.mutable_train()->set_batch_size_per_rank(64);
  data.Map("batch_size", "train.batch_size_per_rank");
  if (data.Integer("num_workers", data.Take("num_workers"), 0) > 0) data.Map("num_workers", "data.threads");
  JsonSection splits = data.Section("splits");
  splits.MapTheRest(*DataConfig::Splits::descriptor(), "data.splits.");
  splits.Finish();
  TranslatePreprocessing(data.Section("preprocessing"), config);
  data.Finish();
}

void CheckStages(JsonSection& train, size_t unets) {
  const Json& mask = train.Take("unet_training_mask");
  if (mask.is_null() && unets <= 1) return;
  Json first_only = Json::array({true});
  while (first_only.size() < unets) first_only.push_back(false);
  if (mask == first_only) return;
  train.Refuse("unet_training_mask",
               absl::StrCat("must be ", first_only.dump(), ": only a cascade's first U-Net can be trained so far."));
}

void TranslateTrain(JsonSection train, size_t unets, Config& config) {
  CheckStages(train, unets);
  // Python's defaults, where ours differ.
  config.mutable_train()->set_epochs(20);
  config.mutable_checkpoint()->set_every_samples(100000);
  config.mutable_grid()->set_pictures(6);
  config.mutable_validation()->set_samples(INT64_MAX);

  train.Map("epochs", "train.epochs");
  train.Map("epoch_samples", "train.epoch_samples");
  train.Map("validation_samples", "validation.samples");
  train.Map("save_every_n_samples", "checkpoint.every_samples");
  train.Map("n_sample_images", "grid.pictures");
  train.MapFirst("cond_scale", "decoder.sampler.cond_scale");
  train.MapFirst("wd", "optimizer.weight_decay");
  train.MapFirst("cosine_decay_max_steps", "optimizer.cosine_decay_steps");
  for (const std::string key : {"lr", "eps", "warmup_steps", "max_grad_norm"}) train.MapFirst(key, "optimizer." + key);
  if (train.object().contains("max_grad_norm") && train.Take("max_grad_norm").is_null())
    config.mutable_optimizer()->set_max_grad_norm(0);
  train.Map("use_ema", "ema.enabled");
  for (const std::string key : {"beta", "update_every", "update_after_step", "inv_gamma", "power"})
    train.Map("ema_" + key, "ema." + key);
  if (train.Bool("amp", train.Take("amp"), false)) config.mutable_train()->set_precision(TrainConfig::amp);
  if (train.Bool("save_all", train.Take("save_all"), false)) config.mutable_checkpoint()->set_keep_last(0);

  if (train.Take("device") == "cpu") {
    config.mutable_train()->set_device(TrainConfig::cpu);
  } else {
    train.NoEffect("device", "each rank takes a GPU if there is one, as in Python. train.device=cuda insists on it.");
  }
  for (const auto* key : {"find_unused_parameters", "static_graph"})
    train.NoEffect(key, "no parameter is unused here.");
  train.NoEffect("save_latest", "the newest checkpoints are always kept.");
  train.NoEffect("save_best", "the newest checkpoints are kept, and checkpoint.keep_last says how many.");
  train.NoEffect("save_immediately", "the output folder is tested before step 1.");
  train.Finish();
}

// Starting from scratch in silence would waste the user's run.
void TranslateLoad(JsonSection load, const std::string& source_key) {
  if (!load.Take(source_key).is_null() && !load.Bool("only_auto_resume", load.Take("only_auto_resume"), false)) {
    load.Refuse(source_key,
                "names a Python checkpoint. Set it to null. To go on from that checkpoint, first put it into the "
                "output folder with `convert import`.");
  }
}

void TranslateOutputs(JsonSection& root) {
  JsonSection evaluate = root.Section("evaluate");
  for (const auto* key : {"n_evaluation_samples", "FID", "IS", "KID", "LPIPS"}) {
    evaluate.NoEffect(key, "only the validation loss and the grids are computed so far.");
  }
  evaluate.Finish();

  TranslateLoad(root.Section("load"), "source");
  JsonSection tracker = root.Section("tracker");
  TranslateLoad(tracker.Section("load"), "load_from");
  for (const auto* key : {"data_path", "overwrite_data_path"})
    tracker.NoEffect(key, "everything goes into --output_dir.");
  const std::string_view no_tracker = "metrics go to the console and to metrics.jsonl only, so far.";
  if (tracker.Section("log").Take("log_type") != "console") tracker.NoEffect("log", no_tracker);
  for (const auto* key : {"tracker_type", "wandb_entity", "wandb_project", "wandb_run_id", "verbose"})
    tracker.NoEffect(key, no_tracker);
  if (!tracker.Take("save").empty()) tracker.NoEffect("save", "checkpoints go into --output_dir only.");
  tracker.Finish();
}

}  // namespace

absl::StatusOr<Config> TranslateDecoderJson(std::string_view text, std::vector<std::string>& notes) {
  ASSIGN_OR_RETURN(Json json, ParseJson(text));
  if (json.contains("prior")) return BadInput("it is a config of the diffusion prior, which cannot be trained yet.");
  Translation out;
  JsonSection root(std::move(json), "", out);
  root.Map("seed", "seed");
  const size_t unets = TranslateDecoder(root.Section("decoder"), out);
  TranslateData(root.Section("data"), out.config);
  TranslateTrain(root.Section("train"), unets, out.config);
  TranslateOutputs(root);
  root.Finish();
  RETURN_IF_ERROR(out.status);
  notes.insert(notes.end(), out.notes.begin(), out.notes.end());
  return out.config;
}

}  // namespace dalle2
