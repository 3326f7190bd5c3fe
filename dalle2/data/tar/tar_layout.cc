#include "dalle2/data/tar/tar_layout.h"

#include <atomic>

#include "dalle2/base/parallel.h"
#include "dalle2/base/status.h"
#include "dalle2/base/strings.h"
#include "dalle2/data/identity.h"
#include "dalle2/data/rows/embed_record.h"
#include "dalle2/data/selection.h"
#include "dalle2/data/tar/tar_samples.h"

namespace dalle2 {
namespace {

std::vector<uint64_t> SplitIds(const std::vector<TarFiles>& tars) {
  std::vector<uint64_t> ids(tars.size());
  std::ranges::transform(tars, ids.begin(), [](const TarFiles& files) { return files.tar.split_id; });
  return ids;
}

class TarLayout : public Layout {
 public:
  TarLayout(std::vector<TarFiles> tars, const ReadPlan& plan, std::vector<StoredEmbeddings> stored,
            const DataConfig::Source& source, const DataContext& context)
      : tars_(std::move(tars)),
        plan_(plan),
        stored_(std::move(stored)),
        location_(LocationOf(source)),
        context_(context),
        splits_(SplitIds(tars_), context.config.splits(), source.split_rule()),
        digests_(tars_.size()) {}

  std::string Describe() const override {
    return absl::StrCat(WithCommas(std::ssize(tars_)), " WebDataset shard", tars_.size() == 1 ? "" : "s");
  }
  const ReadPlan& read_plan() const override { return plan_; }
  std::vector<FrozenModel> Frozen() const override { return MakersOf(stored_); }

  absl::Status Check() const override {
    RETURN_IF_ERROR(ForEachInParallel(std::ssize(tars_), kWaitingThreads, [this](int64_t i) {
      const Url& tar = tars_[i].tar.url;
      if (tar.is_local()) RETURN_IF_ERROR(File::OpenToRead(tar.text()).status());
      return TarEmbeddings::Open(tars_[i], plan_, context_.storage).status();
    }));
    for (const StoredEmbeddings& stored : stored_) RETURN_IF_ERROR(stored.CheckMadeOf(*this, location_, context_));
    return CheckRowsOfFirstTar();
  }

  DataConfig::SplitRule SplitRule() const override { return splits_.Rule(); }

  std::vector<Shard> Shards(Split split) const override {
    std::vector<Shard> shards;
    for (int64_t i = 0; i < std::ssize(tars_); ++i) {
      const ShardFile& tar = tars_[i].tar;
      if (split == Split::kAll || !splits_.whole_files() || splits_.Of(tar.split_id, "") == split)
        shards.push_back({.name = tar.url.name(), .id = tar.id, .split_id = tar.split_id, .split = split, .file = i});
    }
    return shards;
  }

  absl::StatusOr<std::unique_ptr<ShardReader>> Open(const Shard& shard, int64_t position,
                                                    std::optional<uint64_t> /*order*/) const override {
    const auto wanted = [this, id = shard.split_id, split = shard.split](std::string_view key) {
      return split == Split::kAll || splits_.Of(id, key) == split;
    };
    const auto take_digest = [this, file = shard.file](uint64_t digest) { digests_[file] = digest; };
    return ReadTar(tars_[shard.file], plan_, context_, {wanted, position, take_digest});
  }

  std::vector<Shard> Parts(std::span<const double> /*cuts*/) const override { return Shards(Split::kAll); }

  absl::StatusOr<DataPart> Stamp(const Shard& part, bool /*only_names*/) const override {
    return StampOfFiles({tars_[part.file].tar.url}, context_.storage);
  }

  absl::StatusOr<uint64_t> Digest(const Shard& part) const override {
    if (const uint64_t known = digests_[part.file]; known != 0) return known;
    return DigestOfFiles({tars_[part.file].tar.url}, context_.storage);
  }

  std::vector<Url> EmbeddingFiles() const override {
    std::vector<Url> files = tars_[0].keyed == nullptr ? std::vector<Url>() : tars_[0].keyed->files();
    for (const TarFiles& tar : tars_) files.insert(files.end(), {tar.image_embeddings, tar.text_embeddings});
    std::erase_if(files, [](const Url& file) { return file.empty(); });
    return files;
  }

  absl::StatusOr<int64_t> MeasureBytes(const Shard& part, int64_t most) const override {
    ASSIGN_OR_RETURN(const std::unique_ptr<Stream> stream, context_.storage.Open(tars_[part.file].tar.url));
    std::vector<char> block(1 << 20);
    int64_t bytes = 0;
    for (int64_t count = 1; count > 0 && bytes < most; bytes += count) {
      ASSIGN_OR_RETURN(count, stream->Read(block));
    }
    return bytes;
  }

 private:
  // Rows that another program wrote may not be at their keys' places, and that shows only at a tar's end.
  absl::Status CheckRowsOfFirstTar() const {
    const TarFiles& first = tars_[0];
    if (first.rows_are_ours || (first.image_embeddings.empty() && first.text_embeddings.empty()))
      return absl::OkStatus();
    ASSIGN_OR_RETURN(const std::unique_ptr<ShardReader> reader, Open(Shards(Split::kAll)[0], 0, std::nullopt));
    for (;;) {
      ASSIGN_OR_RETURN(const std::optional<Record> record, reader->Next());
      if (!record) return absl::OkStatus();
    }
  }

  const std::vector<TarFiles> tars_;
  const ReadPlan plan_;
  const std::vector<StoredEmbeddings> stored_;
  const std::string location_;
  const DataContext& context_;
  const FileSplits splits_;
  mutable std::vector<std::atomic<uint64_t>> digests_;  // Of the tars that have been read whole. Otherwise 0.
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
  ASSIGN_OR_RETURN(const auto reader, ReadTar(files, plan, context, {.filtered = false}));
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

// `tars` have no embeddings attached yet.
absl::Status CheckTarsHaveFields(const DataConfig::Source& source, const std::vector<TarFiles>& tars,
                                 const DataContext& context) {
  const ReadPlan plan = {{.channels = 0, .metadata = true}};
  const auto read = [&](int64_t part, const Storage& /*storage*/, const MetadataSource::Visit& visit) -> absl::Status {
    ASSIGN_OR_RETURN(const auto reader, ReadTar(tars[part], plan, context, {.filtered = false}));
    for (;;) {
      ASSIGN_OR_RETURN(const std::optional<Record> record, reader->Next());
      if (!record) return absl::OkStatus();
      visit(record->metadata, [&] { return record->name; });
    }
  };
  return CheckFieldsExist({.config = source, .holder = "a .json member", .read = read}, std::ssize(tars), context);
}

}  // namespace

absl::StatusOr<std::unique_ptr<Layout>> OpenTarLayout(const DataConfig::Source& source, const SampleSpec& wanted,
                                                      const DataContext& context) {
  ReadPlan plan = {wanted};
  const absl::StatusOr<std::vector<ShardFile>> files = ListShardFiles(source.url(), ShardFormat::kTar, context);
  RETURN_IF_ERROR(At("data.url", files.status()));
  if (!source.metadata_url().empty())
    return BadInput("data.metadata_url goes with a folder of embeddings, and data.url has shards. Clear it.");
  std::vector<TarFiles> tars;
  for (const ShardFile& file : *files) tars.push_back({.tar = file});
  if (context.filter.needs_fields()) RETURN_IF_ERROR(CheckTarsHaveFields(source, tars, context));
  RETURN_IF_ERROR(FindImageEmbeds(source, context, tars, plan));
  RETURN_IF_ERROR(FindText(source, context, tars, plan));
  std::vector<StoredEmbeddings> stored;
  if (tars[0].keyed != nullptr) stored.push_back(tars[0].keyed->stored());
  for (const Url& file : {tars[0].image_embeddings, tars[0].text_embeddings}) {
    if (file.empty() || (!stored.empty() && stored.back().folder.text() == file.parent().text())) continue;
    ASSIGN_OR_RETURN(stored.emplace_back(), StoredEmbeddings::Open(file.parent(), context.storage));
  }
  return std::make_unique<TarLayout>(std::move(tars), plan, std::move(stored), source, context);
}

}  // namespace dalle2
