#include "dalle2/cli/dalle_transfer.h"

#include "dalle2/base/status.h"
#include "dalle2/checkpoint/recipe_folder.h"
#include "dalle2/cli/imported_run.h"
#include "dalle2/compat/dalle_files.h"
#include "dalle2/compat/torch_writer.h"
#include "dalle2/compat/vae_files.h"
#include "dalle2/compat/weights_file.h"
#include "dalle2/config/fields.h"
#include "dalle2/model/vae/kinds.h"
#include "dalle2/nn/frozen.h"
#include "dalle2/tasks/dalle_task.h"
#include "dalle2/tasks/pretrained.h"
#include "dalle2/tasks/task_factory.h"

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

TensorMap WithPrefix(const TensorMap& weights, std::string_view prefix) {
  TensorMap some;
  for (const auto& [name, tensor] : weights) {
    if (name.starts_with(prefix)) some[name.substr(prefix.size())] = tensor;
  }
  return some;
}

absl::StatusOr<ImportedStage> VaeStage(const Config& config, const TensorMap& weights, const Path& folder) {
  RETURN_IF_ERROR(CheckUnused(folder));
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

absl::Status ImportVae(Config config, const TensorMap& weights, const DalleImport& request) {
  RETURN_IF_ERROR(ApplyOverrides(request.overrides, config));
  RETURN_IF_ERROR(CheckBounds(config));
  ASSIGN_OR_RETURN(ImportedStage stage, VaeStage(config, weights, request.out));
  return WriteRun(std::move(stage));
}

absl::StatusOr<Config> VqganConfigOf(const DalleImport& request) {
  if (request.yaml.empty()) return BadInput("it has a VQGAN. Give that one's .yaml with --config.");
  ASSIGN_OR_RETURN(const VaeConfig vae, ReadVqganYaml(request.yaml));
  return PretrainedConfig(vae);
}

// The VAE inside a DALL-E's weights.
absl::StatusOr<ImportedStage> InnerVae(const DalleImport& request, const TorchFile& file) {
  ASSIGN_OR_RETURN(const TensorMap all, WeightsIn(file, file.root()["weights"]));
  const Path folder = request.out / "vae";
  if (all.contains("vae.model.quant_conv.weight")) {
    ASSIGN_OR_RETURN(const Config config, VqganConfigOf(request));
    return VaeStage(config, WithPrefix(all, "vae.model."), folder);
  }
  if (!request.yaml.empty()) return BadInput("it says its own config. Leave --config out.");
  if (all.contains("vae.enc.blocks.input.w")) {
    ASSIGN_OR_RETURN(const StoredVae stored, OpenAiVaeOf(WithPrefix(all, "vae.")));
    return VaeStage(PretrainedConfig(stored.config), stored.weights, folder);
  }
  ASSIGN_OR_RETURN(const Config config, VaeConfigOf(file.root()["vae_params"]));
  return VaeStage(config, WithPrefix(all, "vae."), folder);
}

absl::Status ImportTransformer(const DalleImport& request, const TorchFile& file) {
  if (file.root()["weights"].entries.empty())
    return BadInput(
        "it holds no weights, as after a save with ZeRO. Put in those of DeepSpeed's zero_to_fp32.py, under the key "
        "'weights'.");
  ASSIGN_OR_RETURN(ImportedStage vae, InnerVae(request, file));
  ASSIGN_OR_RETURN(const std::unique_ptr<Vae> model, MakeVae(vae.config.vae()));
  ASSIGN_OR_RETURN(Config config, DalleConfigOf(file.root()["hparams"]));
  config.mutable_encoder()->set_vae("stage:vae");
  config.mutable_data()->set_image_size(vae.config.data().image_size());
  RETURN_IF_ERROR(ApplyOverrides(request.overrides, config));
  config.mutable_dalle()->set_num_image_tokens(model->shape().tokens);
  config.mutable_dalle()->set_image_fmap_size(config.data().image_size() / model->shape().stride);
  ASSIGN_OR_RETURN(const ModelLayout layout, LayOut(config));
  ImportedStage dalle = {.folder = request.out / "dalle", .config = layout.config};
  ASSIGN_OR_RETURN(dalle.imported, ImportDalle(file, layout));
  for (const std::string& note : dalle.imported.notes) LOG(WARNING) << request.from.string() << ": " << note;

  // The file does not name its tokenizer, and only the size tells a wrong one.
  SampleSpec spec = SpecOf(config);
  EncoderConfig text_only;
  text_only.set_tokenizer(config.encoder().tokenizer());
  ASSIGN_OR_RETURN(const Encoders text, Encoders::Load(config, text_only, "", spec));
  LOG_IF(WARNING, spec.tokenizer->vocab_size() != config.dalle().num_text_tokens())
      << "the tokenizer has fewer tokens than the model. If it is not the model's own, import again with "
         "encoder.tokenizer.";
  RETURN_IF_ERROR(BindWeights(model->Parameters(), WithPrefix(vae.imported.state, "weights/"), "it"));
  dalle.frozen = {text.identity[0], Identity("VAE", "stage:vae", FingerprintWeights(model->Parameters(), 0))};

  Recipe recipe;
  for (const ImportedStage* stage : {&vae, &dalle}) {
    RETURN_IF_ERROR(CheckUnused(stage->folder));
    Recipe::Stage& added = *recipe.add_stage();
    added.set_name(stage->folder.filename());
    *added.mutable_config() = stage->config;
  }
  recipe.mutable_stage(0)->set_skip(true);
  RETURN_IF_ERROR(WriteRecipe(request.out, recipe));
  RETURN_IF_ERROR(WriteRun(std::move(vae)));
  return WriteRun(std::move(dalle));
}

absl::Status ImportAny(const DalleImport& request, const TorchFile& file) {
  const Pickled& root = file.root();
  if (!root["state_dict"].entries.empty()) {
    ASSIGN_OR_RETURN(const Config config, VqganConfigOf(request));
    ASSIGN_OR_RETURN(const TensorMap weights, WeightsIn(file, root["state_dict"]));
    return ImportVae(config, weights, request);
  }
  if (root["hparams"]["dim"].kind != Pickled::Kind::kNone) return ImportTransformer(request, file);
  if (!request.yaml.empty()) return BadInput("it says its own config. Leave --config out.");
  ASSIGN_OR_RETURN(const Config config, VaeConfigOf(root["hparams"]));
  ASSIGN_OR_RETURN(const TensorMap weights, WeightsIn(file, root["weights"]));
  return ImportVae(config, weights, request);
}

// The state_dict, and the checkpoint around it.
absl::StatusOr<std::pair<TensorMap, c10::IValue>> PythonForm(const Chain& chain, bool averaged) {
  const Chain::Stage& stage = chain.decoders.empty() ? *chain.vae : chain.decoders[0];
  if (stage.config.has_vae() && !stage.config.vae().has_discrete())
    return BadInput("a pretrained VAE is as it was imported. Give Python its own files.");
  ASSIGN_OR_RETURN(auto read, ReadForExport(stage.folder, averaged));
  auto& [layout, state] = read;
  if (stage.config.has_vae()) return std::pair(state, VaeCheckpoint(stage.config, state));
  for (const auto& [alias, name] : layout.aliases) state[alias] = state.at(name);
  state.merge(DalleBuffers(layout.config.dalle()));
  ASSIGN_OR_RETURN(const std::shared_ptr<const FrozenVae> vae, chain.LoadVae(stage, {}));
  for (const auto& [name, tensor] : vae->weights()) state[PythonVaeName(vae->config().vae(), name)] = tensor;
  Config vae_config = vae->config();
  vae_config.mutable_data()->set_image_size(stage.size());
  LOG_IF(WARNING, vae_config.vae().has_vqgan())
      << "the VQGAN's discriminator is not kept. In its .yaml, set lossconfig to `target: "
         "taming.modules.losses.vqperceptual.DummyLoss` alone.";
  LOG_IF(WARNING, std::ranges::count(stage.config.dalle().attn_types(), DalleConfig::sparse) > 0)
      << "DeepSpeed's sparse layers see other random blocks than ours.";
  return std::pair(state, DalleCheckpoint(layout.config, vae_config, state));
}

}  // namespace

bool IsDalleFile(const TorchFile& file) {
  return !file.root()["hparams"].entries.empty() || !file.root()["state_dict"].entries.empty();
}

absl::Status ImportDalleFile(const DalleImport& request, const TorchFile& file) {
  return At(request.from.string(), ImportAny(request, file));
}

absl::Status ImportOpenAiVae(const DalleImport& request) {
  if (!request.yaml.empty()) return BadInput("OpenAI's files say their own config. Leave --config out.");
  const absl::StatusOr<StoredVae> stored =
      ReadOpenAiVae(IsFolder(request.from) ? request.from : request.from.parent_path());
  return At(request.from.string(),
            stored.ok() ? ImportVae(PretrainedConfig(stored->config), stored->weights, request) : stored.status());
}

absl::Status ExportDalle(const Chain& chain, const Path& out, bool averaged) {
  if (out.extension() != ".pt" && out.extension() != ".safetensors")
    return BadInput("--out must end in .pt or .safetensors.");
  ASSIGN_OR_RETURN(const auto form, PythonForm(chain, averaged));
  RETURN_IF_ERROR(MakeFolders(out.parent_path()));
  RETURN_IF_ERROR(out.extension() == ".pt" ? WriteTorchFile(out, form.second) : WriteSafetensors(out, form.first));
  LOG(INFO) << "Wrote " << out.string() << ".";
  return absl::OkStatus();
}

}  // namespace dalle2
