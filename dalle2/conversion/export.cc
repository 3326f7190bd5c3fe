#include "dalle2/conversion/export.h"

#include "dalle2/base/status.h"
#include "dalle2/compat/torch_writer.h"
#include "dalle2/families/make_task.h"
#include "dalle2/families/python_format.h"
#include "dalle2/sampling/cascade.h"

namespace dalle2 {
namespace {

// A VAE or a CLIP is exported only if nothing that uses it is there.
std::vector<Cascade::Stage*> StagesToExport(Cascade& cascade) {
  if (!cascade.stages().empty()) return cascade.stages();
  return {cascade.vae ? &*cascade.vae : &*cascade.clip};
}

absl::Status CheckOptions(const Cascade& cascade, const PythonFormat::Traits& format, const Path& out,
                          const ExportOptions& options) {
  if (options.with_clip && !format.may_hold_clip) return BadInput("--with_clip is for a prior or a decoder.");
  const bool fits = out.extension() == ".safetensors" || (out.extension() == ".pt" && format.exports_checkpoint);
  if (!fits) return BadInput("--out must end in ", format.exports_checkpoint ? ".pt or " : "", ".safetensors.");
  if (cascade.prior && !cascade.decoders.empty())
    return BadInput(
        "Python keeps a prior and a decoder in two files. Export each from its own folders, as in "
        "--checkpoint=DIR/prior.");
  if (!cascade.decoders.empty() && cascade.decoders[0].from_size() > 0)
    return BadInput("Python's decoder holds the whole cascade. Add the stages before the upsampler to --checkpoint.");
  return absl::OkStatus();
}

absl::StatusOr<Exported> ExportStage(const Cascade& cascade, const Cascade::Stage& stage, int64_t index,
                                     bool averaged) {
  const PythonFormat& format = stage.family()->Python();
  RETURN_IF_ERROR(format.CheckExport(stage.config));
  ExportRequest request = {.stage = index, .load_vae = [&] { return cascade.LoadVae(stage, {}); }};
  ASSIGN_OR_RETURN(request.layout, LayOut(stage.config));
  for (const auto& [name, shape] : request.layout.shapes) request.weights[name] = at::empty(shape);
  ASSIGN_OR_RETURN(CheckpointReader reader, CheckpointReader::Open(stage.folder));
  ASSIGN_OR_RETURN(const bool has_ema, reader.ReadWeights(request.weights, averaged));
  LOG(INFO) << "Exporting the " << (has_ema ? "EMA" : "live") << " weights of " << stage.folder.string() << ".";
  return format.Export(request);
}

}  // namespace

absl::Status ExportWeights(const std::string& checkpoints, const Path& out, const ExportOptions& options) {
  if (Exists(out.parent_path() / "manifest.textproto"))
    return BadInput("--out is inside a checkpoint. Write it elsewhere.");
  for (const char* config : {"config.json", "open_clip_config.json"}) {
    if (Exists(out) && Exists(out.parent_path() / config) &&
        (out.filename() == "model.safetensors" || out.filename() == "open_clip_model.safetensors"))
      return BadInput("--out would write over the weights of the pretrained model in that folder. Give another name.");
  }
  ASSIGN_OR_RETURN(Cascade cascade, Cascade::Open(checkpoints));
  const std::vector<Cascade::Stage*> stages = StagesToExport(cascade);
  RETURN_IF_ERROR(CheckOptions(cascade, stages[0]->family()->Python().traits(), out, options));
  Exported all;
  for (int64_t i = 0; i < std::ssize(stages); ++i) {
    ASSIGN_OR_RETURN(Exported part, ExportStage(cascade, *stages[i], i, options.averaged));
    all.state_dict.merge(part.state_dict);
    all.checkpoint = part.checkpoint;
  }
  if (options.with_clip) {
    ASSIGN_OR_RETURN(const Encoders encoders, cascade.LoadTextEncoders({}, SampleSpec()));
    for (const auto& [name, tensor] : encoders.clip->weights()) all.state_dict["clip.clip." + name] = tensor;
  }
  RETURN_IF_ERROR(MakeFolders(out.parent_path()));
  RETURN_IF_ERROR(out.extension() == ".pt" ? WriteTorchFile(out, all.checkpoint)
                                           : WriteSafetensors(out, all.state_dict));
  LOG(INFO) << "Wrote " << out.string() << ".";
  return absl::OkStatus();
}

}  // namespace dalle2
