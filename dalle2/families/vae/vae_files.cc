#include "dalle2/families/vae/vae_files.h"

#include <yaml-cpp/yaml.h>

#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "dalle2/base/status.h"
#include "dalle2/compat/weights_file.h"
#include "dalle2/config/fields.h"
#include "dalle2/text/encoding.h"

namespace dalle2 {
namespace {

std::string Joined(const YAML::Node& node) {
  return node.IsSequence() ? absl::StrJoin(node.as<std::vector<std::string>>(), ",") : node.as<std::string>();
}

absl::StatusOr<VaeConfig> Translate(const YAML::Node& model) {
  const auto target = model["target"].as<std::string>();
  if (!target.ends_with(".VQModel") && !target.ends_with(".GumbelVQ"))
    return BadInput("model.target is ", target, ", and only taming's VQModel and GumbelVQ can be used.");
  const YAML::Node params = model["params"];
  const YAML::Node network = params["ddconfig"];
  if (params["remap"] && !params["remap"].IsNull())
    return BadInput("model.params.remap is not supported. Remove it, to use the whole codebook.");
  for (const auto& [key, value] : {std::pair{"in_channels", "3"},
                                   {"out_ch", "3"},
                                   {"double_z", "false"},
                                   {"resamp_with_conv", "true"},
                                   {"give_pre_end", "false"}}) {
    if (network[key] && !absl::EqualsIgnoreCase(Joined(network[key]), value))
      return BadInput("model.params.ddconfig.", key, " must be ", value, ".");
  }
  VaeConfig config;
  VqganConfig& vqgan = *config.mutable_vqgan();
  vqgan.set_gumbel(target.ends_with("GumbelVQ"));
  for (const std::string key :
       {"n_embed", "embed_dim", "ch", "ch_mult", "z_channels", "num_res_blocks", "attn_resolutions", "resolution"}) {
    const YAML::Node value = absl::StrContains(key, "embed") ? params[key] : network[key];
    if (!value) return BadInput("it has no ", key, ". Give the model's own .yaml.");
    RETURN_IF_ERROR(SetField(key, Joined(value), vqgan));
  }
  RETURN_IF_ERROR(CheckBounds(config));
  return config;
}

}  // namespace

absl::StatusOr<StoredVae> OpenAiVaeOf(const TensorMap& weights) {
  StoredVae vae;
  for (const auto& [name, tensor] : weights) vae.weights[name + (name.ends_with(".w") ? "eight" : "ias")] = tensor;
  const auto size = [&](const char* name, int dim) {
    return weights.contains(name) && weights.at(name).dim() == 4 ? weights.at(name).size(dim) : 0;
  };
  OpenAiVaeConfig& config = *vae.config.mutable_openai();
  config.set_n_hid(size("enc.blocks.input.w", 0));
  config.set_n_init(size("dec.blocks.input.w", 0));
  config.set_vocab_size(size("dec.blocks.input.w", 1));
  config.set_n_blk_per_group(std::ranges::count_if(weights, [](const auto& entry) {
    return entry.first.starts_with("enc.blocks.group_1.") && entry.first.ends_with("conv_1.w");
  }));
  if (!CheckBounds(config).ok()) return BadInput("it is not the encoder and the decoder of OpenAI's dVAE.");
  return vae;
}

absl::StatusOr<StoredVae> ReadOpenAiVae(const Path& folder) {
  TensorMap weights;
  for (const auto& [prefix, file] : {std::pair{"enc.", "encoder.pkl"}, {"dec.", "decoder.pkl"}}) {
    ASSIGN_OR_RETURN(const TensorMap half, ReadWeightsFile(folder / file));
    for (const auto& [name, tensor] : half) weights[prefix + name] = tensor;
  }
  return OpenAiVaeOf(weights);
}

absl::StatusOr<VaeConfig> ReadVqganYaml(const Path& path) {
  ASSIGN_OR_RETURN(const std::string bytes, ReadFile(path));
  absl::StatusOr<VaeConfig> config;
  try {
    config = Translate(YAML::Load(DecodeText(bytes).text)["model"]);
  } catch (const YAML::Exception& error) {
    config = BadInput("it is not the config of a VQGAN (", error.what(), "). Give the .yaml that came with the .ckpt.");
  }
  RETURN_IF_ERROR(At(path.string(), config.status()));
  return config;
}

std::string PythonVaeName(const VaeConfig& config, const std::string& name) {
  if (config.has_openai()) return "vae." + name.substr(0, name.rfind('.') + 2);
  return absl::StrCat(config.has_vqgan() ? "vae.model." : "vae.", name);
}

}  // namespace dalle2
