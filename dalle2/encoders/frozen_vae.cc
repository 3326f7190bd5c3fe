#include "dalle2/encoders/frozen_vae.h"

#include "absl/strings/str_format.h"
#include "absl/strings/strip.h"
#include "dalle2/base/hash.h"
#include "dalle2/base/status.h"
#include "dalle2/checkpoint/checkpoint.h"
#include "dalle2/checkpoint/history.h"
#include "dalle2/encoders/pretrained.h"
#include "dalle2/families/vae/diffusers_vae.h"
#include "dalle2/families/vae/vae_run.h"
#include "dalle2/nn/frozen.h"

namespace dalle2 {
namespace {

constexpr const char* kPipelineIndex = "model_index.json";

// The top of a pipeline's repository has only its index. Its VAE is then fetched file by file.
std::vector<std::string> ChooseFiles(const std::set<std::string>& names) {
  if (names.contains(kPipelineIndex)) return {kPipelineIndex};
  for (const char* weights : kDiffusersVaeWeights) {
    if (names.contains("config.json") && names.contains(weights)) return {"config.json", weights};
  }
  return {};
}

absl::StatusOr<Path> FetchFromPipeline(const Hub& hub, const std::string& model) {
  ASSIGN_OR_RETURN(const Path config, FetchFile(hub, {model, "main", "vae/config.json"}));
  Path folder = config.parent_path();
  if (std::ranges::any_of(kDiffusersVaeWeights, [&](const char* name) { return Exists(folder / name); })) return folder;
  absl::Status first_fault;
  for (const char* name : kDiffusersVaeWeights) {
    const absl::Status fetched = FetchFile(hub, {model, "main", absl::StrCat("vae/", name)}).status();
    if (fetched.ok()) return folder;
    first_fault.Update(fetched);
  }
  return first_fault;
}

}  // namespace

absl::StatusOr<std::optional<Path>> FrozenVae::Fetch(const std::string& name, const EncoderConfig& encoder) {
  if (!IsOnHub(name)) return DiffusersVaeIn(name);
  ASSIGN_OR_RETURN(Path folder, FindPretrained("encoder.vae", name, encoder, "", ChooseFiles));
  if (!Exists(folder / kPipelineIndex)) return folder;
  const absl::StatusOr<Path> inner = FetchFromPipeline(HubOf(encoder), std::string(absl::StripPrefix(name, "hf-hub:")));
  RETURN_IF_ERROR(At("encoder.vae", inner.status()));
  return *inner;
}

absl::StatusOr<std::optional<AutoencoderKlConfig>> FrozenVae::SizesOf(EncoderConfig encoder) {
  for (const std::string_view known : {"sd-vae-ft-mse", "sd-vae-ft-ema", "sdxl-vae"}) {
    if (encoder.vae() == absl::StrCat("stabilityai/", known) && IsOnHub(encoder.vae()))
      return AutoencoderKlConfig{.block_out_channels = {128, 256, 512, 512}, .layers_per_block = 2};
  }
  encoder.set_offline(true);
  ASSIGN_OR_RETURN(const std::optional<Path> folder, Fetch(encoder.vae(), encoder));
  if (!folder) return std::nullopt;
  ASSIGN_OR_RETURN(AutoencoderKlConfig config, ReadAutoencoderKlConfig(*folder));
  return config;
}

absl::StatusOr<std::shared_ptr<const FrozenVae>> FrozenVae::Load(const std::string& name, const Path& run_folder,
                                                                 const EncoderConfig& encoder) {
  ASSIGN_OR_RETURN(const std::optional<Path> folder, Fetch(name, encoder));
  std::shared_ptr<FrozenVae> frozen(new FrozenVae());
  RETURN_IF_ERROR(folder ? At("encoder.vae", frozen->LoadDiffusers(name, *folder)) : frozen->LoadRun(name, run_folder));
  return frozen;
}

absl::Status FrozenVae::LoadRun(const std::string& name, const Path& run_folder) {
  const absl::StatusOr<Path> found = FindCheckpoint(ResolveStage(name, run_folder));
  if (!found.ok()) {
    return BadInput("encoder.vae: ", found.status().message(),
                    " `dalle2 convert import` makes one of a pretrained VAE. An AutoencoderKL needs no import: give "
                    "its folder, or OWNER/NAME on the Hugging Face hub.");
  }
  ASSIGN_OR_RETURN(CheckpointReader reader, CheckpointReader::Open(*found));
  config_ = reader.manifest().config();
  absl::StatusOr<std::unique_ptr<Vae>> vae = VaeOfConfig(config_);
  RETURN_IF_ERROR(At("encoder.vae: " + found->string(), vae.status()));
  vae_ = *std::move(vae);
  for (const auto& [key, parameter] : vae_->Parameters()) parameter->value = at::empty(parameter->shape);
  RETURN_IF_ERROR(reader.ReadWeights(weights(), /*averaged=*/true).status());
  identity_ = Identity("VAE", name, FingerprintWeights(vae_->Parameters(), 0));
  return absl::OkStatus();
}

absl::Status FrozenVae::LoadDiffusers(const std::string& name, const Path& folder) {
  ASSIGN_OR_RETURN(const AutoencoderKlConfig config, ReadAutoencoderKlConfig(folder));
  ASSIGN_OR_RETURN(const TensorMap stored, ReadAutoencoderKlWeights(folder));
  diffusers_config_ = config;
  diffusers_folder_ = folder;
  vae_ = std::make_unique<AutoencoderKl>(config);
  RETURN_IF_ERROR(BindWeights(vae_->Parameters(), stored, folder.string()));
  const uint64_t settings =
      Hash(0, absl::StrFormat("%.17g %.17g %d", config.scaling_factor, config.shift_factor, config.norm_num_groups));
  identity_ = Identity("VAE", name, FingerprintWeights(vae_->Parameters(), settings));
  return absl::OkStatus();
}

TensorMap FrozenVae::weights() const {
  TensorMap all;
  for (const auto& [name, parameter] : vae_->Parameters()) all[name] = parameter->value;
  return all;
}

const Vae& FrozenVae::On(at::Device device) const {
  for (const auto& [name, parameter] : vae_->Parameters()) parameter->value = ToDevice(parameter->value, device);
  return *vae_;
}

const Vae& FrozenVae::ForEncoding(at::Device device, at::ScalarType precision) const {
  if (!device.is_cpu() && precision == at::kBFloat16) vae_->SetEncoderPrecision(precision);
  return On(device);
}

absl::Status FrozenVae::CheckFits(const Vae::Shape& shape, const Family& family) {
  const ModelInputs inputs = family.Inputs();
  if (shape.tokens == 0 && inputs.vae && inputs.sample.latent_channels == 0)
    return BadInput("encoder.vae is continuous, and this model reads a VAE's tokens. Give a discrete VAE or a VQGAN.");
  const int64_t size = family.config().data().image_size();
  if (size < 1 || size % shape.stride != 0)
    return BadInput("data.image_size is ", size, ", and the VAE has a ", shape.tokens == 0 ? "latent" : "token",
                    " for each ", shape.stride, " pixels. Set it to a multiple of that.");
  return family.CheckVae(shape);
}

}  // namespace dalle2
