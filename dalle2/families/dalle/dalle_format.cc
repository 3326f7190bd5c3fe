#include "dalle2/families/dalle/dalle_format.h"

#include "absl/strings/str_join.h"
#include "dalle2/base/status.h"
#include "dalle2/compat/hparams.h"
#include "dalle2/compat/weights_file.h"
#include "dalle2/config/fields.h"
#include "dalle2/encoders/encoders.h"
#include "dalle2/encoders/pretrained.h"
#include "dalle2/families/dalle/dalle_family.h"
#include "dalle2/families/dalle/dalle_versions.h"
#include "dalle2/families/vae/vae_format.h"
#include "dalle2/model/dalle/transformer.h"
#include "dalle2/model/vae/kinds.h"
#include "dalle2/nn/frozen.h"

namespace dalle2 {
namespace {

// The script names shared layers by any text.
std::string Numbered(const Pickled& ids) {
  std::map<std::string, size_t> numbers;
  return absl::StrJoin(ids.items, ",", [&](std::string* out, const Pickled* id) {
    absl::StrAppend(out, numbers.emplace(AsOverride(*id), numbers.size()).first->second);
  });
}

// With the training settings that are the script's defaults. It lacks what the VAE decides.
absl::StatusOr<Config> DalleConfigOf(const Pickled& hparams, const DalleKeys& keys) {
  // Where the file is silent, it is the class that decides. Two of its defaults have changed, and the keys show those.
  Config config =
      ScriptDefaults("dalle { num_text_tokens: 10000 } train { batch_size_per_rank: 4 } optimizer { lr: 3e-4 }");
  config.mutable_dalle()->set_shift_tokens(keys.shift_tokens);
  config.mutable_dalle()->set_rotary_emb(keys.rotary_emb);
  if (std::ranges::count(hparams["attn_types"].items, "mlp", &Pickled::text) > 0) {
    return BadInput(
        "it has gMLP layers, which only DALLE-pytorch 0.12.0 to 1.4.0 had. Generate with the version that trained "
        "it.");
  }
  for (const auto& [key, value] : hparams.entries) {
    const std::string& name = key->text;
    if (name == "vae" || name == "sparse_attn" || name == "optimize_for_inference") continue;  // They change no result.
    RETURN_IF_ERROR(
        At("its hparams",
           SetField("dalle." + name, name.starts_with("shared_") ? Numbered(*value) : AsOverride(*value), config)));
  }
  return config;
}

absl::StatusOr<Imported> ImportTransformer(const TorchFile& file, const ModelLayout& layout, const DalleKeys& keys) {
  const auto ignores = [&](std::string_view name) {
    return name.starts_with("vae.") || name == "transformer.pos_emb" || name == "logits_mask" ||
           name.ends_with(".master_layout") || layout.aliases.contains(std::string(name));
  };
  const auto key = [&](const std::string& name) { return keys.NameOf(layout.config.dalle(), name); };
  const PythonNames names = {.optimizer = "opt_state", .model = "weights", .ignores = ignores, .key = key};
  ASSIGN_OR_RETURN(Imported imported, ImportNetwork(file, layout, names));
  if (std::ranges::count(layout.config.dalle().attn_types(), DalleConfig::sparse) > 0)
    imported.notes.emplace_back(
        "its sparse layers saw other random blocks under DeepSpeed than they do here. Train them on for a while.");
  return imported;
}

}  // namespace

void DalleFormat::Describe(const Task& task, ModelLayout& layout) const {
  layout.aliases = DalleAliases(task.config.dalle());
}

bool DalleFormat::RecognizesWeights(const ImportRequest& request) const {
  if (!request.file.ok()) return false;
  const bool is_bare = TorchFile::IsTensor(StateDictOf(*request.file)["to_logits.1.weight"]);
  return is_bare || request.file->root()["hparams"]["dim"].kind != Pickled::Kind::kNone;
}

absl::StatusOr<ImportedRuns> DalleFormat::Import(const ImportRequest& request) const {
  const TorchFile& file = *request.file;
  if (file.root()["hparams"].entries.empty())
    return BadInput(
        "it has a DALL-E's weights without its hparams. Put them into a file of train_dalle.py's for the same model, "
        "under the key 'weights'.");
  if (file.root()["weights"].entries.empty())
    return BadInput(
        "it holds no weights, as after a save with ZeRO. Put in those of DeepSpeed's zero_to_fp32.py, under the key "
        "'weights'.");
  const DalleKeys keys = DalleKeys::Of(file.root()["weights"]);
  ASSIGN_OR_RETURN(Config config, DalleConfigOf(file.root()["hparams"], keys));
  std::vector<std::string> notes;
  RETURN_IF_ERROR(CheckDalleVersion(file, config.dalle(), request.saved_by, notes));
  ASSIGN_OR_RETURN(const TensorMap weights, WeightsIn(file, file.root()["weights"]));
  ASSIGN_OR_RETURN(const ImportedStage vae, ImportInnerVae(request, weights, file.root()["vae_params"]));
  ASSIGN_OR_RETURN(const std::unique_ptr<Vae> model, MakeVae(vae.config.vae()));
  config.mutable_encoder()->set_vae("stage:vae");
  config.mutable_data()->set_image_size(vae.config.data().image_size());
  RETURN_IF_ERROR(ApplyOverrides(request.overrides, config));
  config.mutable_dalle()->set_num_image_tokens(model->shape().tokens);
  config.mutable_dalle()->set_image_fmap_size(config.data().image_size() / model->shape().stride);
  ASSIGN_OR_RETURN(const ModelLayout layout, request.lay_out(config));
  ImportedStage dalle = {.folder = request.out / "dalle", .config = layout.config, .given = config};
  ASSIGN_OR_RETURN(dalle.imported, ImportTransformer(file, layout, keys));
  dalle.imported.notes.insert(dalle.imported.notes.begin(), notes.begin(), notes.end());

  // The file does not name its tokenizer, and only the size tells a wrong one.
  const DalleFamily family(config);
  EncoderConfig text_only;
  text_only.set_tokenizer(config.encoder().tokenizer());
  ASSIGN_OR_RETURN(const Encoders text, Encoders::Load(family, text_only, "", family.Inputs().sample));
  LOG_IF(WARNING, text.spec.tokenizer->vocab_size() != config.dalle().num_text_tokens())
      << "the tokenizer has fewer tokens than the model. If it is not the model's own, import again with "
         "encoder.tokenizer.";
  RETURN_IF_ERROR(BindWeights(model->Parameters(), WithPrefix(vae.imported.state, "weights/"), "it"));
  dalle.frozen = {text.identity[0], Identity("VAE", "stage:vae", FingerprintWeights(model->Parameters(), 0))};

  ImportedRuns runs = {.stages = {vae, dalle}};
  Recipe& recipe = runs.recipe.emplace();
  for (const ImportedStage& stage : runs.stages) {
    Recipe::Stage& added = *recipe.add_stage();
    added.set_name(stage.folder.filename());
    *added.mutable_config() = stage.given;
  }
  recipe.mutable_stage(0)->set_skip(true);
  return runs;
}

}  // namespace dalle2
