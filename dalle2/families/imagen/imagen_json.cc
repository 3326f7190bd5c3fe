#include "dalle2/families/imagen/imagen_json.h"

#include <algorithm>
#include <map>

#include "absl/strings/ascii.h"
#include "absl/strings/strip.h"
#include "dalle2/base/status.h"
#include "dalle2/encoders/frozen_t5.h"
#include "dalle2/families/imagen/imagen_run_json.h"

namespace dalle2 {
namespace {

constexpr std::string_view kOfVersion1 = "is an option of imagen-pytorch 1.x, which 2.0.0 no longer has. Remove it.";

bool IsNullUnet(const Json& unet) { return unet.is_object() && unet.size() == 1 && unet.contains("is_null"); }

// Imagen sets these on its U-Nets, whatever their own sections say.
void NoteIfOverruled(JsonSection& unet, const std::string& key, const Json& actual) {
  if (const Json& value = unet.Take(key); !value.is_null() && value != actual)
    unet.Note(key, absl::StrCat("has no effect: the imagen section makes it ", actual.dump(), ", as in Python."));
}

void TranslateUnet(JsonSection unet, Config& config) {
  ImagenUnetConfig& ours = *config.mutable_imagen()->mutable_unet();
  // UnetConfig's defaults are not those of the class Unet.
  ours.set_attn_heads(16);
  ours.set_attn_dim_head(32);
  NoteIfOverruled(unet, "channels", ours.channels());
  NoteIfOverruled(unet, "channels_out", ours.channels());
  NoteIfOverruled(unet, "text_embed_dim", ours.text_embed_dim());
  NoteIfOverruled(unet, "cond_on_text", ours.cond_on_text());
  NoteIfOverruled(unet, "lowres_cond", config.imagen().has_upsampler());
  for (const auto* key : {"num_image_tokens", "out_dim", "layer_attns_add_text_cond", "dropout"})
    unet.NoEffect(key, "it has none in Python either.");
  unet.NoEffect("resize_mode", "it is for cond_images.");
  if (unet.Integer("cond_images_channels", unet.Take("cond_images_channels"), 0) > 0)
    unet.Refuse("cond_images_channels", "is set, and a U-Net here reads no further image. Remove it.");
  for (const auto* key : {"resnet_groups", "cosine_sim_attn", "image_embed_dim"}) {
    if (!unet.Take(key).is_null()) unet.Refuse(key, kOfVersion1);
  }
  if (!unet.Take("is_null").is_null())
    unet.Refuse("is_null", "makes a NullUnet, which has no other key. Remove those.");
  unet.MapTheRest(*ImagenUnetConfig::descriptor(), "imagen.unet.");
  if (!ours.has_dim()) unet.Refuse("dim", R"(is missing. Give it, or write {"is_null": true} for a NullUnet.)");
  unet.Finish();
}

// Python downloads the T5's config to learn its width. Translating a config must work with no network.
void TranslateText(JsonSection& imagen, Config& config) {
  const std::map<std::string_view, int> original_t5s = {
      {"t5-small", 512}, {"t5-base", 768}, {"t5-large", 1024}, {"t5-3b", 1024}, {"t5-11b", 1024}};
  ImagenUnetConfig& unet = *config.mutable_imagen()->mutable_unet();
  imagen.Map("condition_on_text", "imagen.unet.cond_on_text");
  if (!unet.cond_on_text()) {
    for (const auto* key : {"text_encoder_name", "text_embed_dim"}) imagen.NoEffect(key, "condition_on_text is false.");
    return;
  }
  EncoderConfig& encoder = *config.mutable_encoder();
  encoder.set_t5("google/t5-v1_1-base");
  imagen.Map("text_encoder_name", "encoder.t5");
  // The hub redirects these older names.
  if (original_t5s.contains(encoder.t5()) && !IsFolder(encoder.t5())) encoder.set_t5("google-t5/" + encoder.t5());
  imagen.Map("text_embed_dim", "imagen.unet.text_embed_dim");
  if (unet.has_text_embed_dim()) return;
  if (const auto known = original_t5s.find(absl::StripPrefix(encoder.t5(), "google-t5/"));
      known != original_t5s.end()) {
    unet.set_text_embed_dim(known->second);
  } else if (const absl::StatusOr<T5Shape> shape = FrozenT5::ShapeOf(encoder); shape.ok()) {
    unet.set_text_embed_dim(static_cast<int>(shape->dim));
  } else {
    imagen.Note("text_encoder_name",
                "names a T5 that is not on this machine yet, so its width is taken to be 768. If it has another, "
                "give imagen.unet.text_embed_dim.");
  }
}

void TranslateDiffusion(JsonSection& imagen, const CascadePlace& place, Config& config) {
  ContinuousConfig& diffusion = *config.mutable_imagen()->mutable_diffusion();
  // Python pads this list, and a single value names only the first U-Net's schedule.
  if (place.index < imagen.Take("noise_schedules").size()) {
    imagen.MapAt("noise_schedules", place.index, "imagen.diffusion.noise_schedule");
  } else if (place.index >= 2) {
    diffusion.set_noise_schedule(ContinuousConfig::linear);
  }
  imagen.Map("loss_type", "imagen.diffusion.loss_type");
  MapForStage(imagen, "pred_objectives", place, "imagen.diffusion.pred_objective");
  for (const std::string key : {"min_snr_loss_weight", "min_snr_gamma"})
    MapForStage(imagen, key, place, "imagen.diffusion." + key);
  MapForStage(imagen, "timesteps", place, "imagen.sampler.steps");
  for (const auto* key : {"p2_loss_weight_gamma", "p2_loss_weight_k"}) {
    if (!imagen.Take(key).is_null()) imagen.Refuse(key, kOfVersion1);
  }
}

void TranslateElucidated(JsonSection& imagen, const CascadePlace& place, Config& config) {
  config.mutable_imagen()->mutable_elucidated();
  for (const std::string key :
       {"sigma_min", "sigma_max", "sigma_data", "rho", "P_mean", "P_std", "S_churn", "S_tmin", "S_tmax", "S_noise"})
    MapForStage(imagen, key, place, "imagen.elucidated." + absl::AsciiStrToLower(key));
  MapForStage(imagen, "num_sample_steps", place, "imagen.sampler.steps");
}

void TranslateUpsampler(JsonSection& imagen, const CascadePlace& place, Config& config) {
  if (place.index == 0) {
    if (!imagen.TakeAt("random_crop_sizes", 0).is_null())
      imagen.Refuse("random_crop_sizes", "must be a list that starts with null: only an upsampler trains on crops.");
    for (const auto* key :
         {"lowres_noise_schedule", "lowres_sample_noise_level", "per_sample_random_aug_noise_level", "resize_mode"}) {
      imagen.Take(key);
      if (place.count == 1) imagen.NoEffect(key, "it is for upsamplers, and there is one U-Net.");
    }
    return;
  }
  config.mutable_imagen()->mutable_upsampler()->set_nearest(true);
  imagen.MapAt("image_sizes", place.index - 1, "imagen.upsampler.from_size");
  MapForStage(imagen, "random_crop_sizes", place, "imagen.upsampler.crop_size");
  imagen.Map("lowres_noise_schedule", "imagen.upsampler.noise_schedule");
  imagen.Map("lowres_sample_noise_level", "imagen.upsampler.sample_noise_level");
  if (const std::string key = "per_sample_random_aug_noise_level"; !imagen.Bool(key, imagen.Take(key), true))
    imagen.NoEffect(key, "each small image always gets its own noise level.");
  if (const Json& mode = imagen.Take("resize_mode"); !mode.is_null() && mode != "nearest")
    imagen.Refuse("resize_mode", "must be nearest: an upsampler's small image is always enlarged that way here.");
}

// Returns whether the stage is trained.
bool TranslateImagen(JsonSection imagen, bool elucidated, const CascadePlace& place, Translation& out) {
  Config& config = out.config;
  if (imagen.Bool("video", imagen.Take("video"), false))
    imagen.Refuse("video", "is true, and only images are supported. Set it to false.");
  for (const auto* key : {"temporal_downsample_factor", "resize_cond_video_frames"})
    imagen.NoEffect(key, "it is for video.");
  if (!imagen.Bool("auto_normalize_img", imagen.Take("auto_normalize_img"), true))
    imagen.Refuse("auto_normalize_img", "is false, and images are always scaled to [-1, 1] here. Remove it.");
  const Json& unets = imagen.Take("unets");
  const bool has_unets = unets.is_array() && !std::ranges::all_of(unets, IsNullUnet);
  if (!has_unets) imagen.Refuse("unets", "must be a list with at least one U-Net that is not null.");
  if (imagen.Take("image_sizes").size() != place.count)
    imagen.Refuse("image_sizes", absl::StrCat("must have ", place.count, " sizes: one for each U-Net."));
  imagen.MapAt("image_sizes", place.index, "data.image_size");
  imagen.Map("channels", "imagen.unet.channels");
  // ImagenConfig's default is not that of the class Imagen.
  config.mutable_imagen()->set_cond_drop_prob(0.5);
  imagen.Map("cond_drop_prob", "imagen.cond_drop_prob");
  MapForStage(imagen, "dynamic_thresholding", place, "imagen.sampler.dynamic_thresholding");
  imagen.Map("dynamic_thresholding_percentile", "imagen.sampler.dynamic_thresholding_percentile");
  TranslateText(imagen, config);
  if (elucidated) {
    TranslateElucidated(imagen, place, config);
  } else {
    TranslateDiffusion(imagen, place, config);
  }
  TranslateUpsampler(imagen, place, config);
  if (has_unets) TranslateUnet({unets[place.index], absl::StrCat("imagen.unets[", place.index, "]"), out}, config);
  const bool trained = IsChosenToTrain(imagen, place);
  imagen.Finish();
  return trained;
}

}  // namespace

absl::StatusOr<Recipe> TranslateImagenJson(const Json& json, std::vector<std::string>& notes) {
  const Json::json_pointer list("/imagen/unets");
  Json unets = json.contains(list) ? json[list] : Json();
  // One stage is translated in any case, so that the error names the key.
  if (!unets.is_array() || std::ranges::all_of(unets, IsNullUnet)) unets = Json::array({Json()});
  Recipe recipe;
  for (CascadePlace place = {0, unets.size()}; place.index < place.count; ++place.index) {
    if (IsNullUnet(unets[place.index])) continue;
    Translation out;
    JsonSection root(json, "", out);
    const Json& type = root.Take("type");
    if (!type.is_null() && type != "original" && type != "elucidated")
      root.Refuse("type", "must be original or elucidated.");
    const bool chosen_by_model = TranslateImagen(root.Section("imagen"), type == "elucidated", place, out);
    const bool chosen_by_trainer = TranslateImagenRun(root, place, out.config);
    root.Finish();
    RETURN_IF_ERROR(out.status);
    for (const std::string& note : out.notes) {
      if (std::ranges::count(notes, note) == 0) notes.push_back(note);
    }
    Recipe::Stage& added = *recipe.add_stage();
    *added.mutable_config() = out.config;
    if (place.count > 1) added.set_name(absl::StrCat("unet", place.index + 1));
    if (!chosen_by_model || !chosen_by_trainer) added.set_skip(true);
  }
  return recipe;
}

}  // namespace dalle2
