#include "dalle2/compat/clip_config.h"

#include "dalle2/base/logging.h"
#include "dalle2/base/status.h"
#include "dalle2/compat/json_section.h"

namespace dalle2 {
namespace {

absl::Status Translate(const Path& file, ClipConfig& config,
                       const std::function<void(JsonSection&, Translation&)>& translate) {
  ASSIGN_OR_RETURN(const std::string text, ReadFile(file));
  absl::StatusOr<Json> json = ParseJson(text);
  RETURN_IF_ERROR(At(file.string(), json.status()));
  Translation out;
  *out.config.mutable_clip() = config;
  JsonSection root(*std::move(json), "", out);
  translate(root, out);
  config = out.config.clip();
  return At(file.string(), out.status);
}

void Require(JsonSection& section, const std::string& key, const Json& value) {
  if (const Json& given = section.Take(key); !given.is_null() && given != value) {
    section.Refuse(key, absl::StrCat("is ", given.dump(), ", and only a CLIP with ", value.dump(), " can be used."));
  }
}

void OpenClipTower(JsonSection& tower, const std::string& prefix, int64_t usual_width) {
  if (tower.Take("layers").is_array())
    tower.Refuse("layers", "is that of a ResNet, and only vision transformers can be used.");
  tower.Map("layers", prefix + "layers");
  tower.Map("width", prefix + "width");
  if (const Json& ratio = tower.Take("mlp_ratio"); ratio.is_number()) {
    tower.Set(
        "mlp_ratio",
        std::floor(ratio.get<double>() * static_cast<double>(tower.Integer("width", tower.Take("width"), usual_width))),
        prefix + "mlp_width");
  }
  for (const char* key :
       {"ls_init_value", "act_kwargs", "norm_kwargs", "timm_model_name", "hf_model_name", "tokenizer_kwargs"}) {
    if (!tower.Take(key).empty())
      tower.Refuse(key, "is set, and only CLIP's own transformers and tokenizer can be used.");
  }
  for (const char* key :
       {"attentional_pool", "no_ln_pre", "final_ln_after_pool", "no_causal_mask", "embed_cls", "proj_bias"})
    Require(tower, key, false);
}

void TransformersTower(JsonSection& tower, const std::string& prefix, int usual_heads, int usual_mlp_width) {
  tower.Map("hidden_size", prefix + "width");
  tower.Map("num_hidden_layers", prefix + "layers");
  tower.Set("num_attention_heads", tower.Integer("num_attention_heads", tower.Take("num_attention_heads"), usual_heads),
            prefix + "heads");
  tower.Set("intermediate_size", tower.Integer("intermediate_size", tower.Take("intermediate_size"), usual_mlp_width),
            prefix + "mlp_width");
  Require(tower, "layer_norm_eps", 1e-5);
}

}  // namespace

absl::Status ReadOpenClipConfig(const Path& folder, ClipConfig& config, int& image_size) {
  return Translate(folder / "open_clip_config.json", config, [&](JsonSection& root, Translation& /*out*/) {
    JsonSection model = root.Section("model_cfg");
    model.Map("embed_dim", "clip.embed_dim");
    model.Map("quick_gelu", "clip.quick_gelu");
    JsonSection vision = model.Section("vision_cfg");
    OpenClipTower(vision, "clip.vision.", 768);
    const auto integer = [&](const char* key, int64_t absent) {
      return vision.Integer(key, vision.TakeAt(key, 0), absent);
    };
    vision.Set("patch_size", integer("patch_size", 16), "clip.vision.patch_size");
    vision.Set("head_width", integer("width", 768) / std::max<int64_t>(integer("head_width", 64), 1),
               "clip.vision.heads");
    image_size = static_cast<int>(integer("image_size", 224));
    Require(vision, "pool_type", "tok");
    JsonSection text = model.Section("text_cfg");
    OpenClipTower(text, "clip.text.", 512);
    text.Set("heads", text.Integer("heads", text.Take("heads"), 8), "clip.text.heads");
    for (const std::string key : {"context_length", "vocab_size"}) text.Map(key, "clip.text." + key);
    Require(text, "pool_type", "argmax");
    JsonSection preprocess = root.Section("preprocess_cfg");
    for (const std::string key : {"mean", "std"}) preprocess.Map(key, "clip.vision." + key);
    Require(preprocess, "interpolation", "bicubic");
    Require(preprocess, "resize_mode", "shortest");
  });
}

absl::Status ReadTransformersConfig(const Path& folder, ClipConfig& config, int& image_size) {
  RETURN_IF_ERROR(Translate(folder / "config.json", config, [&](JsonSection& root, Translation& out) {
    if (root.Take("model_type") != "clip")
      root.Refuse("model_type", "is not \"clip\". Give a CLIP with both of its towers.");
    root.Map("projection_dim", "clip.embed_dim");
    // In older files, the section that ends in _dict wins.
    const auto section = [&](const std::string& key) {
      return root.Section(root.Take(key + "_dict").empty() ? key : key + "_dict");
    };
    JsonSection vision = section("vision_config");
    TransformersTower(vision, "clip.vision.", 12, 3072);
    vision.Map("patch_size", "clip.vision.patch_size");
    image_size = static_cast<int>(vision.Integer("image_size", vision.Take("image_size"), 224));
    JsonSection text = section("text_config");
    TransformersTower(text, "clip.text.", 8, 2048);
    text.Map("max_position_embeddings", "clip.text.context_length");
    text.Map("vocab_size", "clip.text.vocab_size");
    out.config.mutable_clip()->set_quick_gelu(vision.Take("hidden_act") != "gelu");
    for (JsonSection* tower : {&vision, &text})
      Require(*tower, "hidden_act", out.config.clip().quick_gelu() ? "quick_gelu" : "gelu");
  }));
  if (!Exists(folder / "preprocessor_config.json")) {
    LOG_FIRST_N(WARNING, 1) << folder.string()
                            << " has no preprocessor_config.json, so images are normalised with OpenAI's mean and "
                               "deviation. Add that file if this CLIP has others.";
    return absl::OkStatus();
  }
  return Translate(folder / "preprocessor_config.json", config, [](JsonSection& root, Translation& /*out*/) {
    for (const std::string key : {"mean", "std"}) root.Map("image_" + key, "clip.vision." + key);
  });
}

}  // namespace dalle2
