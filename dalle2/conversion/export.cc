#include "dalle2/conversion/export.h"

#include "absl/strings/str_join.h"
#include "dalle2/base/status.h"
#include "dalle2/compat/torch_writer.h"
#include "dalle2/config/fields.h"
#include "dalle2/conversion/export_files.h"
#include "dalle2/conversion/model_recipe.h"
#include "dalle2/families/make_task.h"
#include "dalle2/families/python_format.h"
#include "dalle2/sampling/cascade.h"

namespace dalle2 {
namespace {

using Stages = std::vector<Cascade::Stage*>;

// A VAE or a CLIP is exported only if nothing that uses it is there.
Stages StagesToExport(Cascade& cascade) {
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

std::vector<Path> InputsOf(const Cascade& cascade, const Stages& stages) {
  std::vector<Path> inputs;
  for (const Cascade::Stage* stage : stages) {
    const EncoderConfig encoder = cascade.EncodersOf(*stage);
    inputs.insert(inputs.end(), {stage->folder, encoder.clip(), encoder.t5(), encoder.vae(), encoder.tokenizer()});
  }
  std::erase(inputs, Path());
  return inputs;
}

absl::Status CheckPlan(const ExportPlan& plan, bool force) {
  if (!plan.obstacles.empty() && !force) {
    return BadInput(plan.package, " cannot load this model, or would compute something else with it. ",
                    absl::StrJoin(plan.obstacles, " "), " Add --force to write it all the same.");
  }
  for (const std::string& obstacle : plan.obstacles) LOG(WARNING) << obstacle;
  for (const std::string& warning : plan.warnings) LOG(WARNING) << warning;
  return absl::OkStatus();
}

absl::StatusOr<TensorMap> ExportStage(const Cascade::Stage& stage, ExportRequest request, bool averaged) {
  ASSIGN_OR_RETURN(request.layout, LayOut(stage.config));
  for (const auto& [name, shape] : request.layout.shapes) request.weights[name] = at::empty(shape);
  ASSIGN_OR_RETURN(CheckpointReader reader, CheckpointReader::Open(stage.folder));
  ASSIGN_OR_RETURN(const bool has_ema, reader.ReadWeights(request.weights, averaged));
  LOG(INFO) << "Exporting the " << (has_ema ? "EMA" : "live") << " weights of " << stage.folder.string() << ".";
  return stage.family()->Python().Export(request);
}

// As pip takes it, such as "dalle2-pytorch==1.15.6".
std::string Requirement(const ExportPlan& plan) {
  return plan.version ? absl::StrCat(plan.package, "==", plan.version->ToString()) : plan.package;
}

Json ConfigWithRequirement(const ExportPlan& plan) {
  Json config = {{"requires", Requirement(plan)}};
  config.update(plan.config);
  return config;
}

// A path may be any bytes, and JSON must be UTF-8.
std::string Printed(const Json& json) { return json.dump(2, ' ', false, Json::error_handler_t::replace) + "\n"; }

// What DALLE-pytorch's scripts give to torch.save.
absl::Status WriteCheckpoint(const Path& out, const ExportPlan& plan, const TensorMap& state_dict) {
  Json entries = plan.config;
  if (plan.version) entries["version"] = plan.version->ToString();
  entries["epoch"] = 0;
  return WriteTorchFile(out, entries, "weights", state_dict);
}

// The metadata is what `convert import` needs to read the file with no --config.
std::map<std::string, std::string> MetadataOf(const ExportPlan& plan, const PythonFormat& format,
                                              const std::vector<Config>& stages) {
  std::map<std::string, std::string> metadata = {{"format", "pt"}, {"config", Printed(ConfigWithRequirement(plan))}};
  if (plan.version) metadata["version"] = plan.version->ToString();
  if (format.traits().imports_with_config) metadata["recipe"] = PrintText(ModelRecipe(stages));
  return metadata;
}

absl::StatusOr<PlanRequest> DescribeModel(const Cascade& cascade, const Stages& stages, bool with_clip) {
  PlanRequest request = {.load_vae = [&] { return cascade.LoadVae(*stages[0], {}); }};
  for (const Cascade::Stage* stage : stages) {
    ASSIGN_OR_RETURN(const ModelLayout layout, LayOut(stage->config));
    *request.stages.emplace_back(layout.config).mutable_encoder() = cascade.EncodersOf(*stage);
  }
  if (with_clip) request.clip = cascade.NameOfClip();
  if (request.clip == "") return BadInput("no checkpoint says which CLIP made its embeddings. Leave --with_clip out.");
  return request;
}

absl::StatusOr<TensorMap> StateDictFor(const ExportPlan& plan, const Cascade& cascade, const Stages& stages,
                                       const ExportOptions& options) {
  TensorMap state_dict;
  for (int64_t i = 0; i < std::ssize(stages); ++i) {
    const ExportRequest request = {.stage = i, .version = plan.version.value_or(Version()), .load_vae = [&] {
                                     return cascade.LoadVae(*stages[i], {});
                                   }};
    ASSIGN_OR_RETURN(TensorMap part, ExportStage(*stages[i], request, options.averaged));
    state_dict.merge(part);
  }
  if (options.with_clip) {
    ASSIGN_OR_RETURN(const Encoders encoders, cascade.LoadTextEncoders({}, SampleSpec()));
    for (const auto& [name, tensor] : encoders.clip->weights()) state_dict["clip.clip." + name] = tensor;
  }
  return state_dict;
}

}  // namespace

absl::Status ExportWeights(const std::string& checkpoints, const Path& out, const ExportOptions& options) {
  ASSIGN_OR_RETURN(Cascade cascade, Cascade::Open(checkpoints));
  const Stages stages = StagesToExport(cascade);
  const PythonFormat& format = stages[0]->family()->Python();
  if (format.traits().exports_pipeline)
    return BadInput(
        "this model is exported as a pipeline of diffusers. Add --format=diffusers, and give --out a folder.");
  RETURN_IF_ERROR(CheckNotAnInput(out, InputsOf(cascade, stages)));
  RETURN_IF_ERROR(CheckOptions(cascade, format.traits(), out, options));
  ASSIGN_OR_RETURN(const PlanRequest model, DescribeModel(cascade, stages, options.with_clip));
  ASSIGN_OR_RETURN(const ExportPlan plan, format.PlanExport(model));
  RETURN_IF_ERROR(CheckPlan(plan, options.force));

  ASSIGN_OR_RETURN(const TensorMap state_dict, StateDictFor(plan, cascade, stages, options));
  RETURN_IF_ERROR(MakeFolders(out.parent_path()));
  std::string written = out.string();
  if (out.extension() == ".pt") {
    RETURN_IF_ERROR(WriteCheckpoint(out, plan, state_dict));
  } else {
    const Json config = ConfigWithRequirement(plan);
    ASSIGN_OR_RETURN(const Path config_file, ChooseConfigFile(out, config));
    RETURN_IF_ERROR(WriteSafetensors(out, state_dict, MetadataOf(plan, format, model.stages)));
    RETURN_IF_ERROR(WriteFileAtomically(config_file, Printed(config)));
    absl::StrAppend(&written, " and ", config_file.string());
  }
  const char* verdict = plan.obstacles.empty() ? ", for " : ", which as it is will not work in ";
  LOG(INFO) << "Wrote " << written << verdict << Requirement(plan) << ".";
  return absl::OkStatus();
}

}  // namespace dalle2
