#include "dalle2/tasks/feed.h"

#include "dalle2/base/status.h"
#include "dalle2/checkpoint/frozen.h"
#include "dalle2/data/dataset.h"
#include "dalle2/data/shapes.h"
#include "dalle2/tasks/judges.h"

namespace dalle2 {
namespace {

absl::StatusOr<Feed> OpenFeed(const Config& config, const SampleSpec& spec, const Path& run_folder) {
  ASSIGN_OR_RETURN(OpenedData opened, OpenData(config, EncodersInUse(config), spec, run_folder));
  const Encoders& encoders = opened.encoders;
  Feed feed = {.frozen = opened.frozen};
  feed.encode = [config, encoders, keeps_encodings = spec.text_encoding_dim > 0](TensorMap batch,
                                                                                 const Executor::Options& options) {
    batch = encoders.Encode(config, std::move(batch), options);
    if (!keeps_encodings) batch.erase("text_encodings");
    return batch;
  };
  const EncoderConfig& named = config.encoder();
  for (const auto& [key, unused] : {std::pair{"t5", named.has_t5() && !encoders.t5},
                                    {"vae", named.has_vae() && !encoders.vae},
                                    {"tokenizer", named.has_tokenizer() && !encoders.tokenizer}})
    LOG_IF(WARNING, unused && !config.has_vae()) << "encoder." << key << " has no effect on this model.";
  feed.decode = [config, encoders](const at::Tensor& drawn) { return encoders.Decode(config, drawn); };
  const SampleSpec& given = opened.collection.layouts[0]->spec();
  if ((encoders.clip != nullptr || encoders.t5 != nullptr) && (given.always_clip_image || given.always_tokens)) {
    LOG(INFO) << (encoders.t5 == nullptr ? "CLIP" : "T5") << " encodes the "
              << (given.always_clip_image ? "pictures " : "")
              << (given.always_clip_image && given.always_tokens ? "and the " : "")
              << (given.always_tokens ? "captions " : "") << "as they are read.";
  }
  ASSIGN_OR_RETURN(feed.judge, LoadJudge(config, run_folder));
  // Captions take room in the shuffle's windows, so reading them for training too could change its order.
  if (config.evaluate().has_clip_score() && !given.reads_captions()) {
    SampleSpec more = given;
    more.captions = true;
    ASSIGN_OR_RETURN(Collection captioned, Collection::Open(opened.collection.context->config, more));
    ASSIGN_OR_RETURN(feed.captioned, MakeDataset(std::move(captioned), config.seed()));
  }
  ASSIGN_OR_RETURN(feed.data, MakeDataset(std::move(opened.collection), config.seed()));
  return feed;
}

}  // namespace

bool IsBuiltInData(std::string_view url) { return url == kShapesUrl; }

absl::Status PrepareData(const Config& config, const Path& run_folder) {
  return IsBuiltInData(config.data().url())
             ? WriteShapes(run_folder / "data", /*with_embeddings=*/config.encoder().clip().empty())
             : absl::OkStatus();
}

absl::StatusOr<OpenedData> OpenData(const Config& config, const EncoderConfig& encoder, SampleSpec spec,
                                    const Path& run_folder) {
  OpenedData opened;
  ASSIGN_OR_RETURN(opened.encoders, Encoders::Load(config, encoder, run_folder, spec));
  opened.frozen = opened.encoders.identity;
  DataConfig data = config.data();
  if (IsBuiltInData(data.url())) data.set_url(run_folder / "data");
  ASSIGN_OR_RETURN(opened.collection, Collection::Open(data, spec));
  for (const std::unique_ptr<Layout>& layout : opened.collection.layouts) {
    const bool has_tokens = std::ranges::count(layout->Frozen(), "VAE", &FrozenModel::kind) > 0;
    if (const bool wants_tokens = config.has_dalle() && spec.image_embed_dim > 0; has_tokens != wants_tokens) {
      return BadInput(
          wants_tokens
              ? "data.image_embeddings_url holds no tokens of a VAE. Write them with `dalle2 embed`, or clear it."
              : "the stored image embeddings are the tokens of a VAE. Give data.image_embeddings_url those of a CLIP.");
    }
    RETURN_IF_ERROR(MergeFrozen(layout->Frozen(), "stored embeddings were made by", "the run has", opened.frozen));
  }
  return opened;
}

absl::Status AddFeed(const SampleSpec& spec, Task& task) {
  const EncoderConfig& named = task.config.encoder();
  if (named.vae().empty() && (task.config.has_dalle() || task.config.decoder().has_latent()))
    return BadInput(
        "encoder.vae is not set. Give the folder of a run that trained a VAE, or that `dalle2 convert import` made of "
        "one.");
  task.prepare_data = [config = task.config](const Path& folder) { return PrepareData(config, folder); };
  task.blank_batch = [size = task.config.data().image_size(), spec](int64_t samples) {
    TensorMap batch;
    const auto add = [&](const char* name, at::IntArrayRef shape) {
      if (c10::multiply_integers(shape) > 0) batch[name] = at::zeros(shape);
    };
    add("image", {samples, spec.channels, size, size});
    add("image_embed", {samples, spec.image_embed_dim});
    add("text_embed", {samples, spec.text_embed_dim});
    add("text_encodings", {samples, ClipConfig::Text().context_length(), spec.text_encoding_dim});
    if (spec.always_tokens) batch["tokens"] = at::zeros({samples, spec.context_length}, at::kLong);
    return batch;
  };
  task.open_data = [config = task.config, spec](const Path& folder) { return OpenFeed(config, spec, folder); };
  return CheckDataConfig(task.config.data(), spec);
}

}  // namespace dalle2
