#include "dalle2/compat/clip_files.h"

#include <array>
#include <cmath>
#include <set>

#include "absl/strings/match.h"
#include "absl/strings/str_replace.h"
#include "dalle2/base/status.h"
#include "dalle2/compat/clip_config.h"
#include "dalle2/compat/weights_file.h"

namespace dalle2 {
namespace {

struct Tower {
  int width;
  int layers;
};

struct KnownClip {
  std::string_view name;
  std::string_view on_hub;
  int image_size;
  int patch_size;
  Tower vision;
  Tower text;  // Its width is also the embeddings'.
};

constexpr std::array<KnownClip, 8> kKnown = {{
    // timm's copies of OpenAI's weights.
    {"ViT-B/32", "timm/vit_base_patch32_clip_224.openai", 224, 32, {768, 12}, {512, 12}},
    {"ViT-B/16", "timm/vit_base_patch16_clip_224.openai", 224, 16, {768, 12}, {512, 12}},
    {"ViT-L/14", "timm/vit_large_patch14_clip_224.openai", 224, 14, {1024, 24}, {768, 12}},
    {"ViT-L/14@336px", "timm/vit_large_patch14_clip_336.openai", 336, 14, {1024, 24}, {768, 12}},
    {"ViT-B-32", "laion/CLIP-ViT-B-32-laion2B-s34B-b79K", 224, 32, {768, 12}, {512, 12}},
    {"ViT-B-16", "laion/CLIP-ViT-B-16-laion2B-s34B-b88K", 224, 16, {768, 12}, {512, 12}},
    {"ViT-L-14", "laion/CLIP-ViT-L-14-laion2B-s32B-b82K", 224, 14, {1024, 24}, {768, 12}},
    {"ViT-H-14", "laion/CLIP-ViT-H-14-laion2B-s32B-b79K", 224, 14, {1280, 32}, {1024, 24}},
}};

TensorMap FromTransformers(const TensorMap& theirs) {
  TensorMap ours;
  for (const auto& [key, tensor] : theirs) {
    const std::string name =
        absl::StrReplaceAll(key, {{"text_model.embeddings.position_embedding.weight", "positional_embedding"},
                                  {"text_model.embeddings.", ""},
                                  {"text_model.encoder.layers.", "transformer.resblocks."},
                                  {"text_model.final_layer_norm", "ln_final"},
                                  {"text_projection.weight", "text_projection"},
                                  {"vision_model.embeddings.position_embedding.weight", "visual.positional_embedding"},
                                  {"vision_model.embeddings.patch_embedding", "visual.conv1"},
                                  {"vision_model.embeddings.", "visual."},
                                  {"vision_model.pre_layrnorm", "visual.ln_pre"},
                                  {"vision_model.post_layernorm", "visual.ln_post"},
                                  {"vision_model.encoder.layers.", "visual.transformer.resblocks."},
                                  {"visual_projection.weight", "visual.proj"},
                                  {"layer_norm1", "ln_1"},
                                  {"layer_norm2", "ln_2"},
                                  {"mlp.fc1", "mlp.c_fc"},
                                  {"mlp.fc2", "mlp.c_proj"},
                                  {"self_attn.q_proj.", "attn.in_proj_"},
                                  {"self_attn.", "attn."}});
    if (name.ends_with("position_ids") || absl::StrContains(name, ".k_proj.") || absl::StrContains(name, ".v_proj."))
      continue;
    ours[name] = key.ends_with("projection.weight") && tensor.dim() == 2 ? tensor.t().contiguous() : tensor;
    if (!absl::StrContains(key, ".q_proj.")) continue;
    for (const char* part : {".k_proj.", ".v_proj."}) {
      const auto more = theirs.find(absl::StrReplaceAll(key, {{".q_proj.", part}}));
      if (more != theirs.end() && tensor.dim() > 0 && more->second.sizes() == tensor.sizes())
        ours[name] = at::cat({ours[name], more->second});
    }
  }
  return ours;
}

// Such a file has no config, and its shapes say all.
absl::StatusOr<StoredClip> ReadOpenAiFile(const Path& path) {
  bool scripted = false;
  ASSIGN_OR_RETURN(TensorMap weights, ReadWeightsFile(path, &scripted));
  if (!scripted)
    return BadInput(path.string(),
                    " does not say how its weights are used. Give the folder that also holds its open_clip_config.json "
                    "or config.json.");
  for (const char* name : {"input_resolution", "context_length", "vocab_size"}) weights.erase(name);
  std::erase_if(weights, [](const auto& entry) { return entry.first.ends_with("attn_mask"); });
  const auto size = [&](const char* name, int64_t dim) {
    return weights.contains(name) && weights[name].dim() > dim ? weights[name].size(dim) : 0;
  };
  const auto layers = [&](std::string_view prefix) {
    return std::ranges::count_if(weights, [&](const auto& entry) {
      return entry.first.starts_with(prefix) && entry.first.ends_with(".ln_1.bias");
    });
  };
  if (size("visual.proj", 1) == 0)
    return BadInput(path.string(), " is not a CLIP with a vision transformer, and only those can be used.");
  StoredClip clip = {.weights_file = path};
  clip.config.set_embed_dim(size("visual.proj", 1));
  clip.config.set_quick_gelu(true);
  ClipConfig::Vision& vision = *clip.config.mutable_vision();
  vision.set_width(size("visual.proj", 0));
  vision.set_layers(layers("visual."));
  vision.set_patch_size(size("visual.conv1.weight", 2));
  ClipConfig::Text& text = *clip.config.mutable_text();
  text.set_width(size("text_projection", 0));
  text.set_layers(layers("transformer."));
  text.set_context_length(size("positional_embedding", 0));
  text.set_vocab_size(size("token_embedding.weight", 0));
  clip.image_size = vision.patch_size() * static_cast<int>(std::sqrt(size("visual.positional_embedding", 0)));
  clip.weights = std::move(weights);
  return clip;
}

}  // namespace

std::string HubModelOf(std::string_view name) {
  const auto found = std::ranges::find(kKnown, name, &KnownClip::name);
  return found == kKnown.end() ? "" : std::string(found->on_hub);
}

std::vector<std::string> KnownClipNames() {
  std::vector<std::string> names(kKnown.size());
  std::ranges::transform(kKnown, names.begin(), [](const KnownClip& known) { return std::string(known.name); });
  return names;
}

std::optional<StoredClip> SizesOfKnownClip(std::string_view name) {
  const auto known = std::ranges::find(kKnown, name, &KnownClip::name);
  if (known == kKnown.end()) return std::nullopt;
  StoredClip clip = {.image_size = known->image_size};
  clip.config.set_embed_dim(known->text.width);
  clip.config.set_quick_gelu(known->on_hub.ends_with(".openai"));
  clip.config.mutable_vision()->set_patch_size(known->patch_size);
  clip.config.mutable_vision()->set_width(known->vision.width);
  clip.config.mutable_vision()->set_layers(known->vision.layers);
  clip.config.mutable_text()->set_width(known->text.width);
  clip.config.mutable_text()->set_layers(known->text.layers);
  return clip;
}

std::vector<std::string> ChooseClipFiles(const std::set<std::string>& names) {
  for (const auto& [config, weights] : {std::pair{"open_clip_config.json", "open_clip_model.safetensors"},
                                        {"config.json", "model.safetensors"},
                                        {"open_clip_config.json", "open_clip_pytorch_model.bin"},
                                        {"config.json", "pytorch_model.bin"}}) {
    if (!names.contains(config) || !names.contains(weights)) continue;
    std::vector<std::string> chosen = {config, weights};
    if (names.contains("merges.txt")) chosen.emplace_back("merges.txt");
    const bool is_from_transformers = chosen[0] == "config.json";
    if (is_from_transformers && names.contains("preprocessor_config.json"))
      chosen.emplace_back("preprocessor_config.json");
    return chosen;
  }
  return {};
}

absl::StatusOr<StoredClip> ReadClipConfig(const Path& path) {
  ASSIGN_OR_RETURN(const std::vector<std::string> names, ListFolder(path));
  const std::vector<std::string> files = ChooseClipFiles({names.begin(), names.end()});
  if (files.empty()) {
    return BadInput(path.string(),
                    " holds no CLIP. It needs open_clip_config.json with open_clip_model.safetensors, config.json with "
                    "model.safetensors, or a run's checkpoints.");
  }
  StoredClip clip = {.weights_file = path / files[1]};
  RETURN_IF_ERROR(files[0] == "config.json" ? ReadTransformersConfig(path, clip.config, clip.image_size)
                                            : ReadOpenClipConfig(path, clip.config, clip.image_size));
  return clip;
}

absl::StatusOr<StoredClip> ReadClip(const Path& path) {
  if (!IsFolder(path)) return ReadOpenAiFile(path);
  ASSIGN_OR_RETURN(StoredClip clip, ReadClipConfig(path));
  ASSIGN_OR_RETURN(clip.weights, ReadWeightsFile(clip.weights_file));
  if (!clip.weights_file.filename().string().starts_with("open_clip")) clip.weights = FromTransformers(clip.weights);
  if (Exists(path / "merges.txt")) {
    ASSIGN_OR_RETURN(clip.merges, ReadFile(path / "merges.txt"));
  }
  return clip;
}

}  // namespace dalle2
