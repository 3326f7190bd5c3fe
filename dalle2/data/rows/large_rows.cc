#include "dalle2/data/rows/large_rows.h"

#include <cmath>

#include "absl/strings/str_join.h"
#include "dalle2/base/status.h"
#include "dalle2/data/buckets.h"
#include "dalle2/data/identity.h"
#include "dalle2/data/rows/keyed_rows.h"

namespace dalle2 {
namespace {

constexpr std::string_view kLatentsKey = "data.latents_url";
constexpr std::string_view kTextKey = "data.text_embeddings_url";

// Either may be null.
struct Stores {
  std::shared_ptr<const KeyedRows> latents;
  std::shared_ptr<const KeyedRows> text;
};

class LayoutWithLargeRows : public Layout {
 public:
  LayoutWithLargeRows(std::unique_ptr<Layout> inner, Stores stores, std::string location, const DataContext& context)
      : inner_(std::move(inner)),
        stores_(std::move(stores)),
        location_(std::move(location)),
        context_(context),
        plan_(inner_->read_plan()) {
    plan_.stores_latents = stores_.latents != nullptr;
    if (stores_.text == nullptr) return;
    plan_.text_tokens = stores_.text->row_shape()[0];
    plan_.text_encoding_dim = stores_.text->row_shape()[1];
  }

  const ReadPlan& read_plan() const override { return plan_; }

  std::vector<FrozenModel> Frozen() const override {
    std::vector<FrozenModel> frozen = inner_->Frozen();
    for (const KeyedRows* rows : Present())
      std::ranges::copy(rows->stored().record.frozen(), std::back_inserter(frozen));
    return frozen;
  }

  absl::Status Check() const override {
    RETURN_IF_ERROR(inner_->Check());
    for (const KeyedRows* rows : Present()) RETURN_IF_ERROR(rows->stored().CheckMadeOf(*inner_, location_, context_));
    return absl::OkStatus();
  }

  absl::StatusOr<std::unique_ptr<ShardReader>> Open(const Shard& shard, int64_t position,
                                                    std::optional<uint64_t> order) const override {
    ASSIGN_OR_RETURN(std::unique_ptr<ShardReader> reader, inner_->Open(shard, position, order));
    return std::make_unique<Reader>(std::move(reader), *this, shard.split_id);
  }

  // All else is the inner layout's. A run may so go on with or without the stored rows.
  std::string Describe() const override { return inner_->Describe(); }
  DataConfig::SplitRule SplitRule() const override { return inner_->SplitRule(); }
  std::vector<Shard> Shards(Split split) const override { return inner_->Shards(split); }
  std::optional<int64_t> Size(Split split) const override { return inner_->Size(split); }
  std::vector<Shard> Parts(std::span<const double> cuts) const override { return inner_->Parts(cuts); }
  absl::StatusOr<DataPart> Stamp(const Shard& part, bool only_names) const override {
    return inner_->Stamp(part, only_names);
  }
  absl::StatusOr<uint64_t> Digest(const Shard& part) const override { return inner_->Digest(part); }
  std::vector<Url> EmbeddingFiles() const override { return inner_->EmbeddingFiles(); }
  absl::StatusOr<int64_t> MeasureBytes(const Shard& part, int64_t most) const override {
    return inner_->MeasureBytes(part, most);
  }

 private:
  class Reader : public ShardReader {
   public:
    Reader(std::unique_ptr<ShardReader> inner, const LayoutWithLargeRows& layout, uint64_t split_id)
        : inner_(std::move(inner)), layout_(layout), split_id_(split_id) {}

    absl::StatusOr<std::optional<Record>> Next() override { return layout_.Joined(inner_->Next(), split_id_); }
    int64_t position() const override { return inner_->position(); }

   private:
    std::unique_ptr<ShardReader> inner_;
    const LayoutWithLargeRows& layout_;
    uint64_t split_id_;
  };

  std::vector<const KeyedRows*> Present() const {
    std::vector<const KeyedRows*> all = {stores_.latents.get(), stores_.text.get()};
    std::erase(all, nullptr);
    return all;
  }

  absl::StatusOr<std::optional<Record>> Joined(absl::StatusOr<std::optional<Record>> read, uint64_t split_id) const {
    if (!read.ok() || !read->has_value()) return read;
    Record& record = **read;
    if (record.load) {
      record.load = [this, split_id, load = std::move(record.load)] { return Joined(load(), split_id); };
    } else {
      record.read_large_rows = [this, split_id](const Record& loaded) { return Read(loaded, split_id); };
    }
    return read;
  }

  absl::StatusOr<std::optional<LargeRows>> Read(const Record& record, uint64_t split_id) const {
    LargeRows rows;
    for (const auto& [store, key, values] : {std::tuple{stores_.latents.get(), kLatentsKey, &rows.latents},
                                             {stores_.text.get(), kTextKey, &rows.text_encodings}}) {
      if (store == nullptr) continue;
      ASSIGN_OR_RETURN(*values, store->RowOf(record, split_id, key));
      if (values->empty()) return std::nullopt;
      if (!std::ranges::all_of(*values, [](float value) { return std::isfinite(value); }))
        return context_.Skip(record, "zero or non-finite embeddings",
                             absl::StrCat("its row of ", key, " is not finite"));
    }
    if (stores_.latents != nullptr) rows.latent_places = stores_.latents->row_shape().back();
    return rows;
  }

  const std::unique_ptr<Layout> inner_;
  const Stores stores_;
  const std::string location_;
  const DataContext& context_;
  ReadPlan plan_;
};

// Such as "data.image_size=64 and data.fit=crop".
absl::StatusOr<std::string> DescribeImages(const DataConfig& config) {
  ASSIGN_OR_RETURN(const std::vector<Bucket> buckets, BucketsOf(config));
  const auto add_name = [](std::string* out, const Bucket& bucket) { *out += bucket.name(); };
  return absl::StrCat("data.image_size=", config.image_size(), ", data.fit=", DataConfig::Fit_Name(config.fit()),
                      buckets.empty() ? " and no data.buckets" : " and the buckets ",
                      absl::StrJoin(buckets, ", ", add_name));
}

absl::Status CheckLatentsFit(const KeyedRows& rows, const SampleSpec& spec, const DataConfig& config) {
  const EmbedRecord::Latents& stored = rows.stored().record.latents();
  const std::string subject = absl::StrCat("the latents in ", rows.stored().folder);
  if (stored.channels() != spec.latent_channels || stored.stride() != spec.latent_stride) {
    return BadInput(subject, " have ", stored.channels(), " channels for each ", stored.stride(),
                    " pixels, and the model takes ", spec.latent_channels, " for each ", spec.latent_stride,
                    ". Store them with the model's VAE, or set the model's channels or in_channels to ",
                    stored.channels(), " and its latent.stride to ", stored.stride(), ".");
  }
  ASSIGN_OR_RETURN(const std::string made_with, DescribeImages(stored.images()));
  ASSIGN_OR_RETURN(const std::string wanted, DescribeImages(config));
  if (made_with != wanted) {
    return BadInput(subject, " were made with ", made_with, ", and the run has ", wanted,
                    ". Set the same, or run `dalle2 embed` with this config and a new --out.");
  }
  if (config.flip() && !stored.images().flip()) {
    return BadInput("data.flip is set, and ", subject,
                    " lack the mirror images. Run `dalle2 embed` with data.flip=true and a new --out, or set "
                    "data.flip=false.");
  }
  ASSIGN_OR_RETURN(const std::vector<int64_t> shape, RowShapeOfLatents(stored));
  if (rows.row_shape() == shape) return absl::OkStatus();
  return BadInput(subject, " have rows of shape ", FormatShape(rows.row_shape()), ", and their record says ",
                  FormatShape(shape), ". Run `dalle2 embed` with a new --out.");
}

absl::StatusOr<std::shared_ptr<const KeyedRows>> OpenLatents(const std::string& typed, const SampleSpec& spec,
                                                             const DataContext& context) {
  ASSIGN_OR_RETURN(const Url url, Url::Parse(typed));
  if (!url.can_list()) return BadInput("it must be a folder that can be listed: a path, s3:// or hf://.");
  ASSIGN_OR_RETURN(StoredEmbeddings stored, StoredEmbeddings::Open(url, context.storage));
  if (!stored.record.has_latents()) {
    return BadInput(url,
                    " holds no latents. Give the --out of `dalle2 embed --encoder=vae`, with an AutoencoderKL as "
                    "encoder.vae.");
  }
  ASSIGN_OR_RETURN(auto rows, KeyedRows::OpenOwn(std::move(stored), "latents", context));
  RETURN_IF_ERROR(CheckLatentsFit(*rows, spec, context.config));
  return rows;
}

// Null unless `embed` stored T5's encodings there in rows.
absl::StatusOr<std::shared_ptr<const KeyedRows>> OpenEncodings(const std::string& typed, const SampleSpec& spec,
                                                               const DataContext& context) {
  const Url url = Url::Parse(typed).value_or(Url());
  if (url.empty() || !url.can_list()) return nullptr;
  ASSIGN_OR_RETURN(StoredEmbeddings stored, StoredEmbeddings::Open(url, context.storage));
  if (stored.record.format() < kFormatOfLargeRows || stored.record.has_latents()) return nullptr;
  const DataConfig::Captions& captions = context.config.captions();
  if (captions.shuffle_tags() || captions.tag_drop_prob() > 0 || captions.lines() == DataConfig::Captions::one) {
    return BadInput(
        "each image has one stored encoding, so data.captions cannot draw a line, or shuffle or drop tags. Leave those "
        "keys out, or clear this one.");
  }
  ASSIGN_OR_RETURN(auto rows, KeyedRows::OpenOwn(std::move(stored), "text_emb", context));
  if (rows->row_shape().size() == 2 && rows->row_shape()[1] == spec.text_encoding_dim) return rows;
  return BadInput("its rows have shape ", FormatShape(rows->row_shape()), ", and the model takes ",
                  spec.text_encoding_dim,
                  " values for each token. Store them with the model's T5, or set the model's caption_channels or "
                  "text_embed_dim to their last size.");
}

}  // namespace

absl::StatusOr<std::unique_ptr<Layout>> OpenWithLargeRows(DataConfig::Source source, SampleSpec spec,
                                                          const DataContext& context, const OpenLayoutFn& open) {
  Stores stores;
  if (!source.latents_url().empty()) {
    const auto latents = OpenLatents(source.latents_url(), spec, context);
    RETURN_IF_ERROR(At(kLatentsKey, latents.status()));
    stores.latents = *latents;
  }
  if (spec.text_encoding_dim > 0 && !source.text_embeddings_url().empty()) {
    const auto text = OpenEncodings(source.text_embeddings_url(), spec, context);
    RETURN_IF_ERROR(At(kTextKey, text.status()));
    stores.text = *text;
  }
  if (stores.text != nullptr) {
    source.clear_text_embeddings_url();
    spec.text_encoding_dim = 0;
  }
  ASSIGN_OR_RETURN(std::unique_ptr<Layout> inner, open(source, spec));
  if (stores.latents == nullptr && stores.text == nullptr) return inner;
  return std::make_unique<LayoutWithLargeRows>(std::move(inner), std::move(stores), LocationOf(source), context);
}

absl::StatusOr<DataConfig> SettingsOfLatents(const DataConfig& config) {
  if (config.has_random_crop()) {
    return BadInput(
        "stored latents are of one fixed crop of each image, so they do not go with data.random_crop. Clear it with "
        "data.random_crop=, or let the VAE run during training.");
  }
  DataConfig settings;
  settings.set_image_size(config.image_size());
  settings.set_fit(config.fit());
  settings.set_flip(config.flip());
  ASSIGN_OR_RETURN(const std::vector<Bucket> buckets, BucketsOf(config));
  for (const Bucket& bucket : buckets) settings.mutable_buckets()->add_sizes(bucket.name());
  return settings;
}

}  // namespace dalle2
