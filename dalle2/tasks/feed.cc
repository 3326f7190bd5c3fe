#include "dalle2/tasks/feed.h"

#include "dalle2/base/status.h"
#include "dalle2/checkpoint/frozen.h"
#include "dalle2/data/dataset.h"
#include "dalle2/data/shapes.h"

namespace dalle2 {
namespace {

absl::StatusOr<Feed> OpenFeed(const Config& config, const SampleSpec& spec, const Path& run_folder) {
  ASSIGN_OR_RETURN(OpenedData opened, OpenData(config, spec, run_folder));
  Feed feed = {.frozen = opened.frozen};
  const SampleSpec& given = opened.collection.layouts[0]->spec();
  if (opened.clip != nullptr && (given.always_clip_image || given.always_tokens)) {
    feed.encode = [clip = opened.clip, keeps_encodings = spec.text_encoding_dim > 0](TensorMap batch,
                                                                                     const Executor::Options& options) {
      batch = clip->Encode(std::move(batch), options);
      if (!keeps_encodings) batch.erase("text_encodings");
      return batch;
    };
    LOG(INFO) << "CLIP encodes the " << (given.always_clip_image ? "pictures " : "")
              << (given.always_clip_image && given.always_tokens ? "and the " : "")
              << (given.always_tokens ? "captions " : "") << "as they are read.";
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

absl::StatusOr<OpenedData> OpenData(const Config& config, SampleSpec spec, const Path& run_folder) {
  OpenedData opened;
  const bool wants_clip =
      spec.always_clip_image || std::max({spec.image_embed_dim, spec.text_embed_dim, spec.text_encoding_dim}) > 0;
  if (wants_clip && !config.encoder().clip().empty()) {
    ASSIGN_OR_RETURN(opened.clip, FrozenClip::Load(config.encoder(), run_folder));
    RETURN_IF_ERROR(opened.clip->Offer(spec));
    opened.frozen = opened.clip->identity();
  } else if (spec.tokenizer != nullptr) {
    opened.frozen = {IdentityOf(*spec.tokenizer, "OpenAI's")};
  }
  DataConfig data = config.data();
  if (IsBuiltInData(data.url())) data.set_url(run_folder / "data");
  ASSIGN_OR_RETURN(opened.collection, Collection::Open(data, spec));
  for (const std::unique_ptr<Layout>& layout : opened.collection.layouts) {
    RETURN_IF_ERROR(MergeFrozen(layout->Frozen(), "stored embeddings were made by", "the run has", opened.frozen));
  }
  return opened;
}

absl::Status AddFeed(const SampleSpec& spec, Task& task) {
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
