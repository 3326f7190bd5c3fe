#include "dalle2/cli/weights_transfer.h"

#include "dalle2/base/status.h"
#include "dalle2/checkpoint/recipe_folder.h"
#include "dalle2/cli/dalle_transfer.h"
#include "dalle2/cli/imported_run.h"
#include "dalle2/compat/decoder_weights.h"
#include "dalle2/compat/prior_weights.h"
#include "dalle2/tasks/chain.h"
#include "dalle2/tasks/task_factory.h"

namespace dalle2 {
namespace {

absl::StatusOr<TensorMap> PythonState(const Chain::Stage& stage, int64_t index, bool averaged) {
  ASSIGN_OR_RETURN(const auto read, ReadForExport(stage.folder, averaged));
  const auto& [layout, weights] = read;
  if (stage.config.has_clip()) return weights;
  if (stage.config.has_prior()) return ExportPrior(layout, weights);
  std::vector<std::string> notes;
  TensorMap state = ExportUnet(layout, weights, index, notes);
  for (const std::string& note : notes) LOG(WARNING) << note;
  return state;
}

}  // namespace

absl::Status ImportWeights(const Path& from, const TorchFile& file, const Recipe& recipe, const Path& out) {
  const int64_t unets = CountUnets(file);
  const bool single = recipe.stage(0).name().empty();
  // Nothing is written until all stages have been read.
  std::vector<ImportedStage> stages;
  for (const Recipe::Stage& stage : recipe.stage()) {
    const Config& config = stage.config();
    const bool is_unet = config.has_decoder() || config.has_imagen();
    if ((!is_unet && !config.has_prior()) || (!single && is_unet != (unets > 0))) continue;
    ASSIGN_OR_RETURN(const ModelLayout layout, LayOut(config));
    absl::StatusOr<Imported> imported =
        config.has_prior() ? ImportPrior(file, layout) : ImportUnet(file, layout, std::ssize(stages));
    RETURN_IF_ERROR(At(from.string(), imported.status()));
    for (const std::string& note : imported->notes) LOG(WARNING) << from.string() << ": " << note;
    const Path folder = single ? out : out / stage.name();
    RETURN_IF_ERROR(CheckUnused(folder));
    stages.push_back({folder, layout.config, *std::move(imported)});
  }
  if (stages.empty())
    return BadInput("--config has no ", unets > 0 ? "decoder" : "prior", " for ", from.string(),
                    ". A CLIP needs no import: encoder.clip reads it as it is.");
  LOG_IF(WARNING, unets > std::ssize(stages))
      << from.string() << " holds " << unets << " U-Nets, and the config has only the first " << stages.size() << ".";
  if (!single) RETURN_IF_ERROR(WriteRecipe(out, recipe));
  for (ImportedStage& stage : stages) RETURN_IF_ERROR(WriteRun(std::move(stage)));
  return absl::OkStatus();
}

absl::Status ExportWeights(const std::string& checkpoints, const Path& out, const ExportOptions& options) {
  if (Exists(out.parent_path() / "manifest.textproto"))
    return BadInput("--out is inside a checkpoint. Write it elsewhere.");
  ASSIGN_OR_RETURN(Chain chain, Chain::Open(checkpoints));
  if (chain.stages().empty() ? chain.vae.has_value() : chain.stages()[0]->config.has_dalle()) {
    if (options.with_clip) return BadInput("--with_clip is for a prior or a decoder.");
    return ExportDalle(chain, out, options.averaged);
  }
  if (out.extension() != ".safetensors") return BadInput("--out must end in .safetensors.");
  if (chain.prior && !chain.decoders.empty())
    return BadInput(
        "Python keeps a prior and a decoder in two files. Export each from its own folders, as in "
        "--checkpoint=DIR/prior.");
  if (!chain.decoders.empty() && chain.decoders[0].from_size() > 0)
    return BadInput("Python's decoder holds the whole cascade. Add the stages before the upsampler to --checkpoint.");
  const std::vector<Chain::Stage*> stages = chain.stages().empty() ? std::vector{&*chain.clip} : chain.stages();
  TensorMap state;
  for (int64_t i = 0; i < std::ssize(stages); ++i) {
    ASSIGN_OR_RETURN(TensorMap part, PythonState(*stages[i], i, options.averaged));
    state.merge(part);
  }
  if (options.with_clip) {
    if (chain.stages().empty() || stages[0]->config.has_imagen())
      return BadInput("--with_clip is for a prior or a decoder.");
    SampleSpec spec;
    ASSIGN_OR_RETURN(const Encoders readers, chain.LoadReaders({}, spec));
    for (const auto& [name, tensor] : readers.clip->weights()) state["clip.clip." + name] = tensor;
  }
  RETURN_IF_ERROR(MakeFolders(out.parent_path()));
  RETURN_IF_ERROR(WriteSafetensors(out, state));
  LOG(INFO) << "Wrote " << out.string() << ".";
  return absl::OkStatus();
}

}  // namespace dalle2
