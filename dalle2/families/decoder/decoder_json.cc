#include "dalle2/families/decoder/decoder_json.h"

#include <algorithm>
#include <set>

#include "absl/strings/match.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_replace.h"
#include "dalle2/base/status.h"
#include "dalle2/compat/json_section.h"
#include "dalle2/compat/shared_json.h"

namespace dalle2 {
namespace {

// Which U-Net of the cascade is being translated.
struct Stage {
  size_t index;
  size_t count;
};

// A config that was pickled has 0 and 1 for false and true.
Json AsNumber(const Json& value) { return value.is_boolean() ? Json(value.get<bool>() ? 1 : 0) : value; }

// The decoder sets these on its U-Nets, whatever their own sections say.
void NoteIfOverruled(JsonSection& unet, const std::string& key, const Json& actual) {
  if (const Json& value = unet.Take(key); !value.is_null() && AsNumber(value) != AsNumber(actual)) {
    unet.Note(key, absl::StrCat("has no effect: the decoder makes it ", actual.dump(), ", as in Python."));
  }
}

void TranslateUnet(JsonSection unet, bool unconditional, Config& config) {
  const int channels = config.decoder().unet().channels();
  const bool first = !config.decoder().has_upsampler();
  NoteIfOverruled(unet, "channels", channels);
  NoteIfOverruled(unet, "channels_out", channels * (config.decoder().diffusion().learned_variance() ? 2 : 1));
  NoteIfOverruled(unet, "cond_on_image_embeds", first && !unconditional);
  NoteIfOverruled(unet, "lowres_cond", !first);
  NoteIfOverruled(unet, "lowres_noise_cond", config.decoder().unet().lowres_noise_cond());
  for (const auto* key : {"image_embed_dim", "cond_on_text_encodings"}) {
    if (unconditional) unet.NoEffect(key, "the decoder is unconditional.");
  }
  if (!first && !unconditional)
    unet.NoEffect("image_embed_dim", "only the first U-Net gets image embeddings, as in Python.");
  for (const auto* key : {"attend_at_middle", "out_dim"}) unet.NoEffect(key, "it has none in Python either.");
  unet.Map("checkpoint_during_training", "parallel.recompute");
  // This only keeps AdaptDecoder from choosing a transposed convolution.
  if (unet.Bool("nearest_upsample", unet.Take("nearest_upsample"), false)) {
    config.mutable_decoder()->mutable_unet()->set_transposed_upsample(false);
    unet.Note("nearest_upsample", "has an effect only on a model of a version before 0.21.0, as in Python.");
  }
  unet.MapTheRest(*UnetConfig::descriptor(), "decoder.unet.");
  if (first && !unconditional && config.decoder().unet().image_embed_dim() == 0) {
    unet.Refuse("image_embed_dim",
                "is missing. Give the length of the image embeddings, or set decoder.unconditional.");
  }
  unet.Finish();
}

void TranslateDiffusion(JsonSection& decoder, const Stage& stage, Config& config) {
  DiffusionConfig& diffusion = *config.mutable_decoder()->mutable_diffusion();
  for (const std::string key :
       {"timesteps", "loss_type", "learned_variance_constrain_frac", "vb_loss_weight", "p2_loss_weight_k"})
    decoder.Map(key, "decoder.diffusion." + key);
  if (stage.index > 0 && stage.index + 1 == stage.count) diffusion.set_beta_schedule(DiffusionConfig::linear);
  for (const std::string key : {"beta_schedule", "p2_loss_weight_gamma"})
    decoder.MapAt(key, stage.index, "decoder.diffusion." + key);
  // Stages that it does not name have none, and a single value names only the first.
  if (stage.index < std::max<size_t>(decoder.Take("learned_variance").size(), 1)) {
    decoder.MapAt("learned_variance", stage.index, "decoder.diffusion.learned_variance");
  } else {
    diffusion.set_learned_variance(false);
  }
  const auto is_on = [&](const std::string& key) { return decoder.Bool(key, decoder.TakeAt(key, stage.index), false); };
  const bool for_latents_only = is_on("predict_x_start_for_latent_diffusion");
  if (is_on("predict_x_start") && !for_latents_only) diffusion.set_prediction(DiffusionConfig::x_start);
  if (is_on("predict_v")) diffusion.set_prediction(DiffusionConfig::v);
  decoder.MapAt("sample_timesteps", stage.index, "decoder.sampler.steps");
  decoder.NoEffect("sampling_timesteps", "only 0.19.0 had it. The key is sample_timesteps.");
  decoder.Map("ddim_sampling_eta", "decoder.sampler.ddim_eta");
  decoder.Map("use_dynamic_thres", "decoder.sampler.dynamic_thresholding");
  decoder.Map("dynamic_thres_percentile", "decoder.sampler.dynamic_thresholding_percentile");
}

void TranslateUpsampler(JsonSection& decoder, const Stage& stage, Config& config) {
  if (stage.index == 0) {
    for (const auto* key : {"random_crop_sizes", "use_noise_for_lowres_cond", "use_blur_for_lowres_cond",
                            "lowres_downsample_first", "blur_prob", "blur_sigma", "blur_kernel_size",
                            "lowres_noise_sample_level", "lowres_downsample_mode_nearest"}) {
      decoder.Take(key);
      if (stage.count == 1) decoder.NoEffect(key, "it is for upsamplers, and there is one U-Net.");
    }
    return;
  }
  config.mutable_decoder()->mutable_upsampler()->set_nearest(true);
  decoder.NoEffect("lowres_downsample_mode_nearest",
                   "the version that saved the weights decides how images are resized.");
  decoder.Map("lowres_downsample_first", "decoder.upsampler.downsample_first");
  decoder.Map("lowres_noise_sample_level", "decoder.upsampler.sample_noise_level");
  for (const std::string key : {"blur_prob", "blur_sigma", "blur_kernel_size"})
    decoder.Map(key, "decoder.upsampler." + key);
  decoder.MapAt("random_crop_sizes", stage.index, "decoder.upsampler.crop_size");
  // These lists may leave the first U-Net out.
  const auto is_on = [&](const std::string& key, bool absent) {
    return decoder.Bool(key, decoder.TakeAt(key, stage.index - (decoder.Take(key).size() < stage.count ? 1 : 0)),
                        absent);
  };
  if (!is_on("use_blur_for_lowres_cond", true)) config.mutable_decoder()->mutable_upsampler()->set_blur_prob(0);
  if (is_on("use_noise_for_lowres_cond", false)) config.mutable_decoder()->mutable_unet()->set_lowres_noise_cond(true);
}

void TranslateSizes(JsonSection& decoder, const Stage& stage) {
  const Json& size = decoder.Take("image_size");
  const Json& sizes = decoder.Take("image_sizes");
  if (size.is_null() == sizes.is_null())
    return decoder.Refuse("image_sizes", "or image_size must be given, and not both.");
  const std::string key = size.is_null() ? "image_sizes" : "image_size";
  std::set<int64_t> sorted;
  for (const Json& one : decoder.Take(key)) sorted.insert(decoder.Integer(key, one, 0));
  if (sorted.size() != stage.count)
    return decoder.Refuse(key, absl::StrCat("must have ", stage.count, " different sizes: one for each U-Net."));
  const auto own = std::next(sorted.begin(), static_cast<int64_t>(stage.index));
  decoder.Set(key, *own, "data.image_size");
  if (stage.index > 0) decoder.Set(key, *std::prev(own), "decoder.upsampler.from_size");
}

void TranslateDecoder(JsonSection decoder, const Stage& stage, Translation& out) {
  out.config.mutable_decoder()->set_normalize_image_embeds(false);  // So that weights mean the same in both programs.
  decoder.Map("channels", "decoder.unet.channels");
  decoder.Map("image_cond_drop_prob", "decoder.image_cond_drop_prob");
  decoder.Map("text_cond_drop_prob", "decoder.text_cond_drop_prob");
  TranslateDiffusion(decoder, stage, out.config);
  TranslateUpsampler(decoder, stage, out.config);
  const bool unconditional = decoder.Bool("unconditional", decoder.Take("unconditional"), false);
  const Json& unets = decoder.Take("unets");
  if (unets.is_array() && !unets.empty()) {
    TranslateUnet({unets[stage.index], absl::StrCat("decoder.unets[", stage.index, "]"), out}, unconditional,
                  out.config);
  } else {
    decoder.Refuse("unets", "must be a list of at least one U-Net.");
  }
  TranslateSizes(decoder, stage);
  TranslateClip(decoder, out.config);
  for (const auto* key : {"clip_denoised", "clip_x_start"})
    decoder.NoEffect(key, "samples are always clipped, as in Python.");
  if (!decoder.Take("vae").empty())
    decoder.Refuse(
        "vae", "is set, and a JSON config cannot name one. Remove it, and give decoder.latent={...} and encoder.vae.");
  if (!decoder.Bool("auto_normalize_img", decoder.Take("auto_normalize_img"), true)) {
    decoder.Refuse("auto_normalize_img", "is false, and images are always scaled to [-1, 1] here. Remove it.");
  }
  decoder.Finish();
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
    steps.Note("RandomHorizontalFlip", "has settings with no effect: half of the images are flipped, as in Python.");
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
  if (url.is_null() && data.object().empty()) return;  // A config of the model alone.
  if (!url.is_string()) return data.Refuse("webdataset_base_url", "must be a path with {} for the shard's number.");
  if (last < first) return data.Refuse("end_shard", "is below start_shard. It is the number of the last shard.");
  const std::string range =
      absl::StrFormat("{%0*d..%s}", width, first, last == kNoEnd ? "" : absl::StrFormat("%0*d", width, last));
  config.mutable_data()->set_url(absl::StrReplaceAll(url.get<std::string>(), {{"{}", range}}));
  if (absl::StrContains(url.get<std::string>(), "{}")) return;
  for (const auto* key : {"start_shard", "end_shard"}) data.NoEffect(key, "webdataset_base_url has no {}.");
}

void TranslateData(JsonSection data, const Stage& stage, Config& config) {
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
  // One data section serves all stages, and each takes what its U-Net reads.
  if (stage.index > 0) config.mutable_data()->clear_image_embeddings_url();
  if (stage.count > 1 && !config.decoder().unet().cond_on_text_encodings())
    config.mutable_data()->clear_text_embeddings_url();
  TranslateSplits(data);
  TranslatePreprocessing(data.Section("preprocessing"), config);
  data.Finish();
}

// Returns whether the stage is trained.
bool TranslateTrain(JsonSection train, const Stage& stage, Config& config) {
  // Python's defaults, where ours differ.
  config.mutable_train()->set_epochs(20);
  config.mutable_checkpoint()->set_every_samples(100000);
  config.mutable_grid()->set_pictures(6);
  config.mutable_validation()->set_samples(INT64_MAX);

  train.Map("epoch_samples", "train.epoch_samples");
  train.Map("validation_samples", "validation.samples");
  train.Map("save_every_n_samples", "checkpoint.every_samples");
  train.Map("n_sample_images", "grid.pictures");
  // An upsampler with no text has nothing to be guided by.
  if (train.Take("cond_scale").is_array() || stage.index == 0 || config.decoder().unet().cond_on_text_encodings())
    train.MapAt("cond_scale", stage.index, "decoder.sampler.cond_scale");
  TranslateOptimizer(train, stage.index, config);
  const bool trained = train.Bool("unet_training_mask", train.TakeAt("unet_training_mask", stage.index), true);
  if (!trained && stage.count == 1) train.Refuse("unet_training_mask", "leaves nothing to train. Remove it.");
  if (train.Bool("save_all", train.Take("save_all"), false)) config.mutable_checkpoint()->set_keep_last(0);

  if (train.Take("device") == "cpu") {
    config.mutable_train()->set_device(TrainConfig::cpu);
  } else {
    train.NoEffect("device", "each rank takes a GPU if there is one, as in Python. train.device=cuda insists on it.");
  }
  for (const auto* key : {"find_unused_parameters", "static_graph"})
    train.NoEffect(key, "no parameter is unused here.");
  train.NoEffect("save_latest", "the newest checkpoints are always kept.");
  if (train.Bool("save_best", train.Take("save_best"), false)) config.mutable_checkpoint()->set_keep_best(true);
  train.NoEffect("save_immediately", "the output folder is tested before step 1.");
  train.Finish();
  return trained;
}

void TranslateEvaluate(JsonSection evaluate) {
  evaluate.Map("n_evaluation_samples", "evaluate.samples");
  for (const auto& [key, ours] : {std::pair{"FID", "fid"},
                                  {"KID", "kid"},
                                  {"IS", "inception_score"},
                                  {"LPIPS", "lpips"},
                                  {"clip_score", "clip_score"},
                                  {"fd_dinov2", "fd_dinov2"}}) {
    if (evaluate.Take(key).is_null()) continue;
    const std::string field = absl::StrCat("evaluate.", ours);
    evaluate.Set(key, "{}", field);
    JsonSection metric = evaluate.Section(key);
    const Json::json_pointer feature("/feature");
    if (metric.object().contains(feature) && metric.object()[feature] == "logits_unbiased" &&
        std::string_view(key) == "IS")
      metric.Take("feature");
    metric.MapTheRest(*EvaluateConfig::descriptor()->FindFieldByName(ours)->message_type(), field + ".");
    for (const auto* unused :
         {"normalize", "reset_real_features", "sync_on_compute", "dist_sync_on_step", "compute_on_cpu"})
      metric.NoEffect(unused, "the images' range is known, and their features are gathered from all ranks.");
    metric.Finish();
  }
  evaluate.Finish();
}

}  // namespace

absl::StatusOr<Recipe> TranslateDecoderJson(const Json& json, std::vector<std::string>& notes) {
  const Json::json_pointer unets("/decoder/unets");
  const size_t count = json.contains(unets) && json[unets].is_array() ? std::max<size_t>(json[unets].size(), 1) : 1;
  Recipe recipe;
  for (Stage stage = {0, count}; stage.index < count; ++stage.index) {
    Translation out;
    JsonSection root(json, "", out);
    root.Map("seed", "seed");
    TranslateDecoder(root.Section("decoder"), stage, out);
    TranslateData(root.Section("data"), stage, out.config);
    const bool trained = TranslateTrain(root.Section("train"), stage, out.config);
    TranslateEvaluate(root.Section("evaluate"));
    TranslateTracker(root, out.config);
    root.Finish();
    RETURN_IF_ERROR(out.status);
    for (const std::string& note : out.notes) {
      if (std::ranges::count(notes, note) == 0) notes.push_back(note);
    }
    Recipe::Stage& added = *recipe.add_stage();
    *added.mutable_config() = out.config;
    if (count > 1) added.set_name(absl::StrCat("unet", stage.index + 1));
    if (!trained) added.set_skip(true);
  }
  return recipe;
}

}  // namespace dalle2
