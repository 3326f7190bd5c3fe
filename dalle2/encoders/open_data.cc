#include "dalle2/encoders/open_data.h"

#include "dalle2/base/status.h"
#include "dalle2/checkpoint/frozen.h"
#include "dalle2/data/shapes.h"

namespace dalle2 {

namespace {

absl::StatusOr<Collection> OpenTogether(const DataConfig& data, const SampleSpec& spec, Communicator& group) {
  if (group.size() == 1) return Collection::Open(data, spec);
  const auto catalog = std::make_shared<Catalog>();
  absl::StatusOr<Collection> collection;
  RETURN_IF_ERROR(LongWorkOnRankZero(group, [&] {
    catalog->StartKeepingContents();
    collection = Collection::Open(data, spec, catalog);
    return collection.status();
  }));
  const std::string answers = Broadcast(group, catalog->StopAndSerialize());
  if (group.rank() == 0) return collection;
  catalog->Merge(answers);
  return Collection::Open(data, spec, catalog);
}

}  // namespace

bool IsBuiltInData(std::string_view url) { return url == kShapesUrl || url == kMixedShapesUrl; }

absl::Status PrepareData(const Config& config, const Path& run_folder) {
  return IsBuiltInData(config.data().url())
             ? WriteShapes(run_folder / "data", /*with_embeddings=*/config.encoder().clip().empty(),
                           /*mixed=*/config.data().url() == kMixedShapesUrl)
             : absl::OkStatus();
}

absl::StatusOr<OpenedData> OpenData(const Family& family, const EncoderConfig& encoder, const SampleSpec& spec,
                                    const Path& run_folder, Communicator& group) {
  absl::StatusOr<Encoders> encoders = Encoders::Load(family, encoder, run_folder, spec);
  RETURN_IF_ERROR(AllReduceStatus(group, encoders.status()));
  OpenedData opened = {.encoders = *std::move(encoders)};
  opened.frozen = opened.encoders.identity;
  DataConfig data = family.config().data();
  if (IsBuiltInData(data.url())) data.set_url(run_folder / "data");
  ASSIGN_OR_RETURN(opened.collection, OpenTogether(data, opened.encoders.spec, group));
  for (const std::unique_ptr<Layout>& layout : opened.collection.layouts) {
    const bool has_tokens = std::ranges::count(layout->Frozen(), "VAE", &FrozenModel::kind) > 0;
    if (const bool wants_tokens = spec.embed_is_tokens && spec.image_embed_dim > 0; has_tokens != wants_tokens) {
      return BadInput(
          wants_tokens
              ? "data.image_embeddings_url holds no tokens of a VAE. Write them with `dalle2 embed`, or clear it."
              : "the stored image embeddings are the tokens of a VAE. Give data.image_embeddings_url those of a CLIP.");
    }
    RETURN_IF_ERROR(MergeFrozen(layout->Frozen(), "stored embeddings were made by", "the run has", opened.frozen));
  }
  return opened;
}

}  // namespace dalle2
