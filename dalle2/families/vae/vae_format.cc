#include "dalle2/families/vae/vae_format.h"

#include "dalle2/base/status.h"
#include "dalle2/compat/weights_file.h"
#include "dalle2/config/fields.h"
#include "dalle2/families/vae/vae_files.h"
#include "dalle2/model/vae/kinds.h"
#include "dalle2/nn/frozen.h"

namespace dalle2 {
namespace {

constexpr int kUsualSize = 256;  // DALLE-pytorch's, for pretrained VAEs.

Config PretrainedConfig(const VaeConfig& vae) {
  Config config;
  *config.mutable_vae() = vae;
  config.mutable_data()->set_image_size(kUsualSize);
  config.mutable_ema()->set_enabled(false);
  return config;
}

// With the training settings that are the script's defaults.
absl::StatusOr<Config> VaeConfigOf(const Pickled& hparams) {
  Config config = ScriptDefaults(
      "vae { discrete {} } data { image_size: 256 } train { batch_size_per_rank: 8 } optimizer { lr: 1e-3 "
      "half_life_steps: 3431 max_grad_norm: 0 }");
  for (const auto& [key, value] : hparams.entries) {
    RETURN_IF_ERROR(
        At("its VAE's hparams",
           SetField((key->text == "image_size" ? "data." : "vae.discrete.") + key->text, AsOverride(*value), config)));
  }
  RETURN_IF_ERROR(CheckBounds(config));
  return config;
}

absl::StatusOr<ImportedStage> VaeStage(const Config& config, const TensorMap& weights, const Path& folder) {
  ASSIGN_OR_RETURN(const std::unique_ptr<Vae> vae, MakeVae(config.vae()));
  RETURN_IF_ERROR(BindWeights(vae->Parameters(), weights, "it"));
  ImportedStage stage = {.folder = folder, .config = config};
  TensorMap& state = stage.imported.state = {{"trainer/updates", at::zeros({})}};
  for (const auto& [name, parameter] : vae->Parameters()) {
    state["weights/" + name] = parameter->value;
    if (config.ema().enabled()) state["ema/" + name] = parameter->value;
    if (config.vae().has_discrete())
      state["adam_m/" + name] = state["adam_v/" + name] = at::zeros({}).expand(parameter->shape);
  }
  return stage;
}

absl::StatusOr<ImportedRuns> ImportVae(Config config, const TensorMap& weights, const ImportRequest& request) {
  RETURN_IF_ERROR(ApplyOverrides(request.overrides, config));
  RETURN_IF_ERROR(CheckBounds(config));
  ASSIGN_OR_RETURN(ImportedStage stage, VaeStage(config, weights, request.out));
  return ImportedRuns{.stages = {std::move(stage)}};
}

absl::StatusOr<Config> VqganConfigOf(const ImportRequest& request) {
  if (request.config.empty()) return BadInput("it has a VQGAN. Give that one's .yaml with --config.");
  ASSIGN_OR_RETURN(const VaeConfig vae, ReadVqganYaml(request.config));
  return PretrainedConfig(vae);
}

// OpenAI's VAE is two files, encoder.pkl and decoder.pkl. The user may name either, or their folder.
bool IsOpenAiVae(const Path& from) {
  const bool is_pipeline = Exists(from / "model_index.json");
  return (IsFolder(from) && !is_pipeline) || from.filename() == "encoder.pkl" || from.filename() == "decoder.pkl";
}

bool IsVqgan(const TorchFile& file) { return TorchFile::IsTensor(StateDictOf(file)["quant_conv.weight"]); }

}  // namespace

bool VaeFormat::RecognizesWeights(const ImportRequest& request) const {
  if (IsOpenAiVae(request.from)) return true;
  if (!request.file.ok()) return false;
  const Pickled& root = request.file->root();
  // A DALL-E's hparams have the transformer's width.
  return IsVqgan(*request.file) ||
         (!root["hparams"].entries.empty() && root["hparams"]["dim"].kind == Pickled::Kind::kNone);
}

absl::StatusOr<ImportedRuns> VaeFormat::Import(const ImportRequest& request) const {
  if (request.saved_by && (IsOpenAiVae(request.from) || IsVqgan(*request.file)))
    return BadInput("a pretrained VAE is the same in all versions. Leave --saved_by out.");
  if (IsOpenAiVae(request.from)) {
    if (!request.config.empty()) return BadInput("OpenAI's files say their own config. Leave --config out.");
    const Path folder = IsFolder(request.from) ? request.from : request.from.parent_path();
    if (IsFolder(request.from) && !Exists(folder / "encoder.pkl"))
      return BadInput("it is a folder with no encoder.pkl of OpenAI's VAE. Name the file of weights that is in it.");
    ASSIGN_OR_RETURN(const StoredVae stored, ReadOpenAiVae(folder));
    return ImportVae(PretrainedConfig(stored.config), stored.weights, request);
  }
  const TorchFile& file = *request.file;
  const Pickled& root = file.root();
  if (IsVqgan(file)) {
    ASSIGN_OR_RETURN(const Config config, VqganConfigOf(request));
    ASSIGN_OR_RETURN(const TensorMap weights, WeightsIn(file, StateDictOf(file)));
    return ImportVae(config, weights, request);
  }
  if (!request.config.empty()) return BadInput("it says its own config. Leave --config out.");
  ASSIGN_OR_RETURN(const Config config, VaeConfigOf(root["hparams"]));
  if (request.saved_by && *request.saved_by < Version{0, 2, 5}) {
    return BadInput(
        "before 0.2.5, DALLE-pytorch's VAE did not normalise the pixels, so it would give other tokens here. Import it "
        "with --saved_by=0.2.5, and train it on until it has adapted.");
  }
  ASSIGN_OR_RETURN(const TensorMap weights, WeightsIn(file, root["weights"]));
  ASSIGN_OR_RETURN(ImportedRuns runs, ImportVae(config, weights, request));
  if (!request.saved_by) {
    runs.stages[0].imported.notes.emplace_back(
        "it names no version, and is read as DALLE-pytorch 0.2.5 to 1.6.6, which all compute the same.");
  }
  return runs;
}

absl::StatusOr<ImportedStage> ImportInnerVae(const ImportRequest& request, const TensorMap& weights,
                                             const Pickled& hparams) {
  const Path folder = request.out / "vae";
  if (weights.contains("vae.model.quant_conv.weight")) {
    ASSIGN_OR_RETURN(const Config config, VqganConfigOf(request));
    return VaeStage(config, WithPrefix(weights, "vae.model."), folder);
  }
  if (!request.config.empty()) return BadInput("it says its own config. Leave --config out.");
  if (weights.contains("vae.enc.blocks.input.w")) {
    ASSIGN_OR_RETURN(const StoredVae stored, OpenAiVaeOf(WithPrefix(weights, "vae.")));
    return VaeStage(PretrainedConfig(stored.config), stored.weights, folder);
  }
  ASSIGN_OR_RETURN(const Config config, VaeConfigOf(hparams));
  return VaeStage(config, WithPrefix(weights, "vae."), folder);
}

TensorMap WithPrefix(const TensorMap& weights, std::string_view prefix) {
  TensorMap some;
  for (const auto& [name, tensor] : weights) {
    if (name.starts_with(prefix)) some[name.substr(prefix.size())] = tensor;
  }
  return some;
}

}  // namespace dalle2
