#include "dalle2/conversion/export_pipeline.h"

#include <unistd.h>

#include "dalle2/base/status.h"
#include "dalle2/families/make_task.h"
#include "dalle2/families/python_format.h"
#include "dalle2/sampling/cascade.h"

namespace dalle2 {
namespace {

absl::Status CheckIsFree(const Path& out) {
  std::error_code error;
  if (Exists(out) && !(IsFolder(out) && std::filesystem::is_empty(out, error)))
    return BadInput(out.string(), " already exists. Give --out a new or empty folder.");
  if (Exists(out.parent_path() / "manifest.textproto"))
    return BadInput("--out is inside a checkpoint. Write it elsewhere.");
  return absl::OkStatus();
}

absl::StatusOr<PipelineRequest> ReadModel(const Cascade& cascade, const Cascade::Stage& stage, bool averaged) {
  ASSIGN_OR_RETURN(const ModelLayout layout, LayOut(stage.config));
  PipelineRequest request = {.config = layout.config};
  ASSIGN_OR_RETURN(request.vae, cascade.LoadVae(stage, {}));
  ASSIGN_OR_RETURN(const Encoders encoders, cascade.LoadTextEncoders({}, stage.family()->Inputs().sample));
  request.t5 = encoders.t5;
  for (const auto& [name, shape] : layout.shapes) request.weights[name] = at::empty(shape);
  ASSIGN_OR_RETURN(CheckpointReader reader, CheckpointReader::Open(stage.folder));
  ASSIGN_OR_RETURN(const bool has_ema, reader.ReadWeights(request.weights, averaged));
  LOG(INFO) << "Exporting the " << (has_ema ? "EMA" : "live") << " weights of " << stage.folder.string() << ".";
  return request;
}

}  // namespace

absl::Status ExportPipeline(const std::string& checkpoints, const Path& out, bool averaged) {
  ASSIGN_OR_RETURN(Cascade cascade, Cascade::Open(checkpoints));
  const std::vector<Cascade::Stage*> stages = cascade.stages();
  if (stages.size() != 1 || !stages[0]->family()->Python().traits().exports_pipeline)
    return BadInput(
        "diffusers has no pipeline for this model. Leave --format out to export it for its own Python trainer.");
  std::error_code error;
  const Path folder =
      (std::filesystem::weakly_canonical(std::filesystem::absolute(out, error), error) / "").parent_path();
  if (error) return FileError("write", out, error.value());
  RETURN_IF_ERROR(CheckIsFree(folder));
  ASSIGN_OR_RETURN(PipelineRequest request, ReadModel(cascade, *stages[0], averaged));

  request.folder = absl::StrCat(folder.string(), ".partial.", getpid());
  RETURN_IF_ERROR(MakeFolders(request.folder));
  const absl::StatusOr<std::string> call = stages[0]->family()->Python().ExportPipeline(request);
  const absl::Status written = call.ok() ? RenameDurably(request.folder, folder) : call.status();
  if (!written.ok()) RemoveTree(request.folder).IgnoreError();
  RETURN_IF_ERROR(written);
  LOG(INFO) << "Wrote " << out.string() << ", for diffusers. This call samples as the config does:\n  " << *call;
  return absl::OkStatus();
}

}  // namespace dalle2
