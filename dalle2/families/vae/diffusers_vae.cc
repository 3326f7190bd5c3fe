#include "dalle2/families/vae/diffusers_vae.h"

#include "absl/strings/match.h"
#include "absl/strings/str_replace.h"
#include "dalle2/base/status.h"
#include "dalle2/compat/weights_file.h"
#include "dalle2/io/formats/json.h"
#include "dalle2/text/encoding.h"

namespace dalle2 {
namespace {

// diffusers writes null for a key that is not set.
template <typename T>
void Take(const nlohmann::json& json, const char* key, T& value) {
  if (!json.contains(key) || json[key].is_null()) return;
  if constexpr (std::is_same_v<T, int64_t>) {
    value = GetInt64(json[key]);
  } else if constexpr (std::is_same_v<T, std::vector<int64_t>>) {
    value = GetInt64List(json[key]);
  } else {
    value = json[key].get<T>();
  }
}

absl::Status CheckKind(const nlohmann::json& json, const AutoencoderKlConfig& config) {
  if (const std::string name = json.value("_class_name", "AutoencoderKL"); name != "AutoencoderKL")
    return BadInput("it is a ", name, ", and of diffusers' models only AutoencoderKL can be used.");
  if (const std::string activation = json.value("act_fn", "silu"); activation != "silu" && activation != "swish")
    return BadInput("its act_fn is ", activation, ", and only silu can be used.");
  for (const auto& [key, usual] :
       {std::pair{"down_block_types", "DownEncoderBlock2D"}, {"up_block_types", "UpDecoderBlock2D"}}) {
    std::vector<std::string> types = {usual};
    Take(json, key, types);
    if (types != std::vector<std::string>(config.block_out_channels.size(), usual))
      return BadInput("its ", key, " must have one ", usual, " for each of block_out_channels.");
  }
  for (const char* key : {"latents_mean", "latents_std"}) {
    if (json.contains(key) && !json[key].is_null())
      return BadInput("it has ", key, ", and only scaling_factor and shift_factor can be used.");
  }
  int64_t out_channels = 3;
  Take(json, "out_channels", out_channels);
  if (out_channels != config.in_channels) return BadInput("its in_channels and out_channels differ.");
  return absl::OkStatus();
}

absl::Status CheckSizes(const AutoencoderKlConfig& config) {
  const auto within = [](int64_t size, int64_t most) { return size >= 1 && size <= most; };
  const auto is_width = [&](int64_t width) { return within(width, 65536) && width % config.norm_num_groups == 0; };
  const bool fits = within(config.in_channels, 4) && within(config.latent_channels, 4096) &&
                    within(config.layers_per_block, 100) && within(config.norm_num_groups, 65536) &&
                    within(std::ssize(config.block_out_channels), 12) &&
                    std::ranges::all_of(config.block_out_channels, is_width);
  if (!fits) return BadInput("it has a size that no AutoencoderKL of images can have.");
  if (config.scaling_factor <= 0) return BadInput("its scaling_factor must be above 0.");
  return absl::OkStatus();
}

absl::StatusOr<AutoencoderKlConfig> ParseConfig(const std::string& text) {
  ASSIGN_OR_RETURN(const nlohmann::json json, ParseShallowJson(DecodeText(text).text));
  try {
    AutoencoderKlConfig config;
    Take(json, "in_channels", config.in_channels);
    Take(json, "latent_channels", config.latent_channels);
    Take(json, "block_out_channels", config.block_out_channels);
    Take(json, "layers_per_block", config.layers_per_block);
    Take(json, "norm_num_groups", config.norm_num_groups);
    Take(json, "scaling_factor", config.scaling_factor);
    Take(json, "shift_factor", config.shift_factor);
    Take(json, "use_quant_conv", config.use_quant_conv);
    Take(json, "use_post_quant_conv", config.use_post_quant_conv);
    Take(json, "mid_block_add_attention", config.mid_block_add_attention);
    RETURN_IF_ERROR(CheckKind(json, config));
    RETURN_IF_ERROR(CheckSizes(config));
    return config;
  } catch (const nlohmann::json::exception& error) {
    return BadInput("it is not the config of an AutoencoderKL (", error.what(), ").");
  }
}

// Old versions of diffusers had other names for attention's projections, and sd-vae-ft-mse's file has those.
std::string PresentName(const std::string& name) {
  if (!absl::StrContains(name, ".attentions.")) return name;
  return absl::StrReplaceAll(
      name, {{".query.", ".to_q."}, {".key.", ".to_k."}, {".value.", ".to_v."}, {".proj_attn.", ".to_out.0."}});
}

}  // namespace

std::optional<Path> DiffusersVaeIn(const Path& folder) {
  for (const Path& place : {folder / "vae", folder}) {
    if (Exists(place / "config.json")) return place;
  }
  return std::nullopt;
}

absl::StatusOr<AutoencoderKlConfig> ReadAutoencoderKlConfig(const Path& folder) {
  const Path file = folder / "config.json";
  ASSIGN_OR_RETURN(const std::string text, ReadFile(file));
  absl::StatusOr<AutoencoderKlConfig> config = ParseConfig(text);
  RETURN_IF_ERROR(At(file.string(), config.status()));
  return config;
}

absl::StatusOr<TensorMap> ReadDiffusersWeights(const Path& folder) {
  ASSIGN_OR_RETURN(const std::vector<std::string> names, ListFolder(folder));
  for (const auto& [half, extension] : {std::pair{false, ".safetensors"}, {false, ".bin"}, {true, ".safetensors"}}) {
    // A shard's number follows a dash. Other variants, such as non_ema, follow a dot.
    const std::string stem = half ? "diffusion_pytorch_model.fp16" : "diffusion_pytorch_model";
    TensorMap weights;
    for (const std::string& name : names) {
      if (name != stem + extension && !(name.starts_with(stem + "-") && name.ends_with(extension))) continue;
      ASSIGN_OR_RETURN(TensorMap part, ReadWeightsFile(folder / name));
      weights.merge(part);
    }
    if (!weights.empty()) return weights;
  }
  return BadInput(folder.string(), " has no diffusion_pytorch_model.safetensors or .bin. Download or copy it again.");
}

absl::StatusOr<TensorMap> ReadAutoencoderKlWeights(const Path& folder) {
  ASSIGN_OR_RETURN(const TensorMap stored, ReadDiffusersWeights(folder));
  TensorMap weights;
  for (const auto& [name, tensor] : stored) weights[PresentName(name)] = tensor;
  return weights;
}

}  // namespace dalle2
