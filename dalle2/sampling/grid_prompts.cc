#include "dalle2/sampling/grid_prompts.h"

#include <optional>

#include "absl/strings/escaping.h"
#include "absl/strings/str_join.h"
#include "dalle2/base/status.h"
#include "dalle2/checkpoint/frozen.h"
#include "dalle2/checkpoint/history.h"
#include "dalle2/checkpoint/recipe_folder.h"
#include "dalle2/config/fields.h"
#include "dalle2/data/batch.h"
#include "dalle2/sampling/generate.h"

namespace dalle2 {
namespace {

using Role = SamplingTraits::Role;
using Strings = std::vector<std::string>;

// The checkpoints that come before a model in a cascade.
struct Upstream {
  std::optional<Path> prior;
  std::vector<Path> image_stages;  // For an upsampler, all of them back to a base model, or else none.
  bool image_stages_take_prompts = false;
};

bool ReadsImageEmbed(const Family& family) {
  return family.Traits().follows_prior && family.Inputs().sample.image_embed_dim > 0;
}

bool TakesPrompts(const Family& family) { return ReadsText(family.Inputs().sample) || ReadsImageEmbed(family); }

// The newest checkpoint of each stage before this run in its recipe, the nearest first. None if it is in no recipe.
absl::StatusOr<std::vector<Path>> EarlierInRecipe(const Path& run_folder) {
  const Path own = std::filesystem::absolute(run_folder / "").lexically_normal().parent_path();
  const Path file = own.parent_path() / kRecipeName;
  std::vector<Path> earlier;
  if (!Exists(file)) return earlier;
  ASSIGN_OR_RETURN(const std::string text, ReadFile(file));
  Recipe recipe;
  RETURN_IF_ERROR(ParseText(text, file.string(), recipe));
  for (const Recipe::Stage& stage : recipe.stage()) {
    if (stage.name() == own.filename()) return earlier;
    const absl::StatusOr<Path> checkpoint = FindCheckpoint(ResolveStage("stage:" + stage.name(), run_folder));
    if (checkpoint.ok()) earlier.insert(earlier.begin(), *checkpoint);
  }
  return std::vector<Path>();
}

// A branch follows the stages that the run it came from followed, and that run may be a branch too.
absl::StatusOr<std::vector<Path>> EarlierCheckpoints(const Path& run_folder) {
  ASSIGN_OR_RETURN(std::vector<Path> earlier, EarlierInRecipe(run_folder));
  const absl::StatusOr<Path> newest = FindCheckpoint(run_folder);
  if (!newest.ok()) return earlier;
  // A damaged checkpoint is the trainer's to report.
  const Manifest manifest = ReadManifest(*newest).value_or(Manifest());
  for (int i = manifest.branch_points_size() - 1; i >= 0 && earlier.empty(); --i) {
    const Path checkpoints = Path(manifest.branch_points(i).checkpoint()).parent_path();
    if (checkpoints.filename() != "checkpoints") continue;
    ASSIGN_OR_RETURN(earlier, EarlierInRecipe(checkpoints.parent_path()));
  }
  return earlier;
}

absl::StatusOr<Upstream> FindUpstream(const Family& family, std::vector<FrozenModel> frozen, const Path& run_folder) {
  ASSIGN_OR_RETURN(const std::vector<Path> earlier, EarlierCheckpoints(run_folder));
  // Each stage may have a VAE and a DINOv2 of its own, but all must read text alike.
  std::erase_if(frozen, [](const FrozenModel& model) { return model.kind() == "VAE" || model.kind() == "DINOv2"; });
  Upstream upstream;
  int wanted_size = family.Traits().from_size;
  for (const Path& checkpoint : earlier) {
    ASSIGN_OR_RETURN(const Manifest manifest, ReadManifest(checkpoint));
    if (std::vector<FrozenModel> both = frozen; !MergeFrozen(FrozenOf(manifest), "", "", both).ok()) continue;
    const std::shared_ptr<const Family> stage = MakeFamily(manifest.config());
    const SamplingTraits traits = stage->Traits();
    if (traits.role == Role::kPrior && family.Traits().follows_prior && !upstream.prior) upstream.prior = checkpoint;
    if (wanted_size == 0 || stage->name() != family.name() || manifest.config().data().image_size() != wanted_size)
      continue;
    upstream.image_stages.push_back(checkpoint);
    if (TakesPrompts(*stage)) upstream.image_stages_take_prompts = true;
    wanted_size = traits.from_size;
  }
  if (wanted_size > 0) upstream.image_stages.clear();
  return upstream;
}

// Why the model cannot be prompted, or "".
std::string WhyNoPrompts(const Family& family, const Upstream& upstream) {
  const SamplingTraits traits = family.Traits();
  if (traits.role != Role::kImageGenerator) return "it does not generate images from text";
  if (traits.from_size > 0 && upstream.image_stages.empty()) {
    return absl::StrCat("it enlarges images of ", traits.from_size,
                        " pixels, and no earlier stage of a recipe has a checkpoint that generates those");
  }
  return TakesPrompts(family) || upstream.image_stages_take_prompts ? "" : "it reads neither text nor image embeddings";
}

// On the command line, a comma outside brackets ends a prompt. The list shows where that happened.
void LogPrompts(const Strings& prompts) {
  Strings quoted;
  for (const std::string& prompt : prompts) quoted.push_back(absl::StrCat("\"", absl::Utf8SafeCEscape(prompt), "\""));
  LOG(INFO) << "The grids show " << prompts.size() << (prompts.size() == 1 ? " prompt: " : " prompts: ")
            << absl::StrJoin(quoted, ", ") << ".";
}

// With stored embeddings, training itself may have no encoder.
absl::StatusOr<Encoders> TextEncoders(const Family& family, Encoders loaded, std::vector<FrozenModel> frozen,
                                      const Path& run_folder) {
  const ModelInputs inputs = family.Inputs();
  loaded.vae = nullptr;
  if (loaded.clip != nullptr || loaded.t5 != nullptr || inputs.tokenizer) return loaded;
  EncoderConfig encoder = EncodersInUse(family);
  encoder.clear_vae();
  for (const FrozenModel& model : frozen) {
    if (model.kind() == "CLIP") encoder.set_clip(model.source());
    if (model.kind() == "T5") encoder.set_t5(model.source());
  }
  if (EncoderNames(encoder).empty()) {
    return BadInput("the prompts need the ", inputs.t5 ? "T5" : "CLIP",
                    " that made the stored embeddings, and the data does not say which that is. Name it with encoder.",
                    inputs.t5 ? "t5" : "clip", "=..., or give no prompts.");
  }
  ASSIGN_OR_RETURN(loaded, Encoders::Load(family, encoder, run_folder, inputs.sample));
  RETURN_IF_ERROR(
      MergeFrozen(loaded.identity, "the prompts would be read by", "stored embeddings were made by", frozen));
  return loaded;
}

// Gives `tokens` for a model that reads those, and otherwise what its encoder makes of them.
TensorMap EncodePrompts(const Family& family, const Encoders& encoders, const Strings& prompts, const Job& job) {
  const at::Tensor tokens = TokenizePrompts(prompts, *encoders.spec.tokenizer, encoders.spec.context_length);
  TensorMap encoded =
      encoders.Encode(family, ToModelInput({{keys::kTokens, tokens}}, job.device), {job.device, job.precision});
  for (auto& [name, tensor] : encoded) tensor = tensor.cpu();
  return encoded;
}

// What `sample` gives for these checkpoints and prompts.
absl::StatusOr<at::Tensor> RunUpstream(const std::vector<Path>& checkpoints, const GenerationRequest& request,
                                       const Job& job) {
  ASSIGN_OR_RETURN(Cascade cascade, Cascade::OpenCheckpoints(checkpoints));
  ASSIGN_OR_RETURN(const GenerationInputs inputs, GenerationInputs::Read(request, cascade));
  Tensors parts;
  RETURN_IF_ERROR(Generate(cascade, request, inputs, job, [&](int64_t, const at::Tensor& results) {
    parts.push_back(results);
    return absl::OkStatus();
  }));
  return at::cat(parts);
}

absl::StatusOr<at::Tensor> SmallImages(const Upstream& upstream, GenerationRequest request, const Job& job) {
  LOG(INFO) << "The earlier stages generate the images that this one enlarges for grid.prompts.";
  std::vector<Path> checkpoints = upstream.image_stages;
  if (upstream.prior) checkpoints.push_back(*upstream.prior);
  request.text_embed_replaces_prior = !upstream.prior;
  if (!upstream.image_stages_take_prompts) {
    request.count = std::ssize(request.prompts);
    request.prompts.clear();
  }
  return RunUpstream(checkpoints, request, job);
}

}  // namespace

absl::StatusOr<TensorMap> GridPromptInputs(const Family& family, const Encoders& encoders,
                                           const std::vector<FrozenModel>& frozen, const Path& run_folder,
                                           const Job& job) {
  const Config& config = family.config();
  ASSIGN_OR_RETURN(const Upstream upstream, FindUpstream(family, frozen, run_folder));
  if (const std::string why = WhyNoPrompts(family, upstream); !why.empty()) {
    LOG(WARNING) << "grid.prompts has no effect on this model: " << why << ".";
    return TensorMap();
  }
  const SampleSpec spec = family.Inputs().sample;
  GenerationRequest request = {.prompts = {config.grid().prompts().begin(), config.grid().prompts().end()}};
  LogPrompts(request.prompts);
  // The earlier stages name their own encoders, and only share this run's settings for the hub.
  request.encoder = config.encoder();
  for (const char* key : {"clip", "t5", "vae", "tokenizer"}) RETURN_IF_ERROR(SetField(key, "", request.encoder));

  TensorMap batch;
  const bool embeds_text = ReadsImageEmbed(family) && !upstream.prior;
  if (ReadsText(spec) || embeds_text) {
    ASSIGN_OR_RETURN(const Encoders text_encoders, TextEncoders(family, encoders, frozen, run_folder));
    const TensorMap text = EncodePrompts(family, text_encoders, request.prompts, job);
    if (spec.always_tokens) batch[keys::kTokens] = text.at(keys::kTokens);
    if (spec.text_encoding_dim > 0) batch[keys::kTextEncodings] = text.at(keys::kTextEncodings);
    if (spec.empty_text_encoding) batch[keys::kEmptyTextEncoding] = text.at(keys::kEmptyTextEncoding);
    if (embeds_text) batch[keys::kImageEmbed] = text.at(keys::kTextEmbed);
  }
  LOG_IF(INFO, embeds_text) << "No earlier stage of a recipe is a trained prior, so for grid.prompts the decoder gets "
                               "CLIP's embedding of the text in place of an image's. A prior gives better images.";
  if (ReadsImageEmbed(family) && upstream.prior) {
    LOG(INFO) << "The prior makes the image embeddings for grid.prompts.";
    ASSIGN_OR_RETURN(batch[keys::kImageEmbed], RunUpstream({*upstream.prior}, request, job));
    if (const int64_t length = batch[keys::kImageEmbed].size(1); length != spec.image_embed_dim) {
      return BadInput("the embeddings of ", upstream.prior->string(), " have length ", length,
                      ", and this model takes ", spec.image_embed_dim, ". Give this stage no prompts.");
    }
  }
  if (!upstream.image_stages.empty()) {
    ASSIGN_OR_RETURN(batch[keys::kLowresImage], SmallImages(upstream, request, job));
  }
  return batch;
}

}  // namespace dalle2
