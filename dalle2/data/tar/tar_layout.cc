#include "dalle2/data/tar/tar_layout.h"

#include "dalle2/base/hash.h"
#include "dalle2/base/parallel.h"
#include "dalle2/base/status.h"
#include "dalle2/base/strings.h"
#include "dalle2/data/rows/embed_record.h"
#include "dalle2/data/tar/tar_samples.h"

namespace dalle2 {
namespace {

// From this many shards on, a split takes whole shards, so that training reads no held-out bytes. With fewer, a shard
// is too coarse: it may be a whole class.
constexpr size_t kShardsToSplitWhole = 100;

class TarLayout : public Layout {
 public:
  TarLayout(std::vector<TarFiles> tars, const ReadPlan& plan, std::vector<FrozenModel> frozen,
            const DataContext& context)
      : tars_(std::move(tars)),
        plan_(plan),
        frozen_(std::move(frozen)),
        context_(context),
        whole_shards_(tars_.size() >= kShardsToSplitWhole) {
    for (const Split split : {Split::kTrain, Split::kVal, Split::kTest}) {
      const auto [begin, end] = SplitRange(split, context.config.splits());
      if (end > begin && std::ranges::none_of(tars_, [&](const TarFiles& files) { return IsIn(split, files.id); }))
        whole_shards_ = false;
    }
  }

  std::string Describe() const override {
    return absl::StrCat(WithCommas(std::ssize(tars_)), " WebDataset shard", tars_.size() == 1 ? "" : "s");
  }
  const ReadPlan& read_plan() const override { return plan_; }
  std::vector<FrozenModel> Frozen() const override { return frozen_; }

  absl::Status Check() const override {
    return ForEachInParallel(std::ssize(tars_), kWaitingThreads, [this](int64_t i) {
      if (tars_[i].tar.is_local()) RETURN_IF_ERROR(File::OpenToRead(tars_[i].tar.text()).status());
      return TarEmbeddings::Open(tars_[i], plan_, context_.storage).status();
    });
  }

  std::vector<Shard> Shards(Split split) const override {
    std::vector<Shard> shards;
    for (int64_t i = 0; i < std::ssize(tars_); ++i) {
      const TarFiles& files = tars_[i];
      if (!whole_shards_ || IsIn(split, files.id))
        shards.push_back({.name = files.tar.name(), .id = files.id, .split = split, .file = i});
    }
    return shards;
  }

  absl::StatusOr<std::unique_ptr<ShardReader>> Open(const Shard& shard, int64_t position,
                                                    std::optional<uint64_t> /*order*/) const override {
    const auto wanted = [this, id = shard.id, split = shard.split](std::string_view key) {
      return whole_shards_ || IsIn(split, Hash(id, key));
    };
    return ReadTar(tars_[shard.file], plan_, context_, wanted, position);
  }

 private:
  bool IsIn(Split split, uint64_t hash) const {
    const auto [begin, end] = SplitRange(split, context_.config.splits());
    const double place = SplitPlace(hash);
    return place >= begin && place < end;
  }

  const std::vector<TarFiles> tars_;
  const ReadPlan plan_;
  const std::vector<FrozenModel> frozen_;
  const DataContext& context_;
  bool whole_shards_;
};

// Of a row, in the first file that has a header.
absl::StatusOr<std::vector<int64_t>> RowShape(const std::vector<TarFiles>& tars, Url TarFiles::* file,
                                              const Storage& storage) {
  absl::StatusOr<NpyRows> rows;
  for (const TarFiles& files : tars) {
    rows = NpyRows::Open(files.*file, storage);
    if (!absl::IsDataLoss(rows.status())) break;
  }
  RETURN_IF_ERROR(rows.status());
  return std::vector(rows->shape().begin() + 1, rows->shape().end());
}

// The length of the first sample's KEY.npy, or 0.
absl::StatusOr<int64_t> OwnEmbeddingLength(const TarFiles& files, const DataContext& context) {
  const ReadPlan plan = {{.channels = 0, .image_embed_dim = SampleSpec::kAsStored}};
  ASSIGN_OR_RETURN(const auto reader, ReadTar(files, plan, context, [](std::string_view) { return true; }, 0));
  ASSIGN_OR_RETURN(const std::optional<Record> record, reader->Next());
  return record ? std::ssize(record->image_embed) : 0;
}

absl::Status FindImageEmbeds(const DataConfig::Source& source, const DataContext& context, std::vector<TarFiles>& tars,
                             ReadPlan& plan) {
  if (plan.image_embed_dim == 0) return absl::OkStatus();
  ASSIGN_OR_RETURN(const auto keyed, KeyedRows::Open(source.image_embeddings_url(), plan.image_embed_dim, context));
  for (TarFiles& files : tars) files.keyed = keyed;
  if (keyed != nullptr) return absl::OkStatus();
  const bool any_length = plan.image_embed_dim == SampleSpec::kAsStored;
  ASSIGN_OR_RETURN(const bool in_files, AttachEmbeddings(source.image_embeddings_url(), /*text=*/false, context, tars));
  if (in_files && any_length) {
    ASSIGN_OR_RETURN(const std::vector<int64_t> shape, RowShape(tars, &TarFiles::image_embeddings, context.storage));
    plan.image_embed_dim = shape.empty() ? 1 : std::max<int64_t>(shape.back(), 1);
  }
  // With no CLIP to fall back on, each sample is asked for its own.
  if (in_files || (!any_length && plan.clip_image_size == 0)) return absl::OkStatus();
  ASSIGN_OR_RETURN(const int64_t length, OwnEmbeddingLength(tars[0], context));
  if (length == 0) return plan.ComputeImageEmbeds();
  if (any_length) plan.image_embed_dim = length;
  return absl::OkStatus();
}

absl::Status FindText(const DataConfig::Source& source, const DataContext& context, std::vector<TarFiles>& tars,
                      ReadPlan& plan) {
  // The files hold one of the two, and CLIP gives both at once.
  if ((plan.text_embed_dim > 0) == (plan.text_encoding_dim > 0)) return plan.ComputeText();
  std::vector<TarFiles> paired = tars;
  ASSIGN_OR_RETURN(const bool in_files, AttachEmbeddings(source.text_embeddings_url(), /*text=*/true, context, paired));
  if (!in_files) return plan.ComputeText();
  ASSIGN_OR_RETURN(const std::vector<int64_t> shape, RowShape(paired, &TarFiles::text_embeddings, context.storage));
  const bool other_kind = (shape.size() == 2) != (plan.text_encoding_dim > 0);
  if (other_kind && source.text_embeddings_url().empty()) return plan.ComputeText();
  if (plan.text_encoding_dim > 0) plan.text_tokens = shape.size() == 2 ? shape[0] : 1;
  tars = std::move(paired);
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<std::unique_ptr<Layout>> OpenTarLayout(const DataConfig::Source& source, const SampleSpec& wanted,
                                                      const DataContext& context) {
  ReadPlan plan = {wanted};
  absl::StatusOr<std::vector<TarFiles>> tars = ListTars(source.url(), context);
  RETURN_IF_ERROR(At("data.url", tars.status()));
  if (!source.metadata_url().empty())
    return BadInput("data.metadata_url goes with a folder of embeddings, and data.url has shards. Clear it.");
  RETURN_IF_ERROR(FindImageEmbeds(source, context, *tars, plan));
  RETURN_IF_ERROR(FindText(source, context, *tars, plan));
  std::vector<FrozenModel> frozen;
  if (tars->front().keyed != nullptr) frozen = tars->front().keyed->frozen();
  for (const Url& file : {tars->front().image_embeddings, tars->front().text_embeddings}) {
    if (!file.empty()) RETURN_IF_ERROR(AddMakersOf(file.parent(), context.storage, frozen));
  }
  return std::make_unique<TarLayout>(*std::move(tars), plan, std::move(frozen), context);
}

}  // namespace dalle2
