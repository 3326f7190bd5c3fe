#include "dalle2/encoders/embedding.h"

#include <cmath>
#include <future>
#include <numeric>
#include <set>

#include "absl/strings/match.h"
#include "dalle2/base/status.h"
#include "dalle2/base/strings.h"
#include "dalle2/data/batch.h"
#include "dalle2/data/identity.h"
#include "dalle2/data/loader/bucket_order.h"
#include "dalle2/data/rows/embed_record.h"
#include "dalle2/data/rows/large_rows.h"
#include "dalle2/data/scan.h"
#include "dalle2/data/tar/tar_samples.h"
#include "dalle2/encoders/embed_folder.h"
#include "dalle2/encoders/open_data.h"
#include "dalle2/families/registry.h"
#include "dalle2/io/formats/npy.h"
#include "dalle2/io/formats/parquet.h"
#include "dalle2/text/encoding.h"
#include "dalle2/training/run_folder.h"
#include "dalle2/training/stepper.h"

namespace dalle2 {
namespace {

// What is stored of one of the encoder's results.
struct Column {
  std::string kind;  // In its files' names.
  std::string value;
  std::vector<int64_t> row_shape;
  at::ScalarType type;
  Tensors parts = {};  // They may have fewer tokens than a row.
};

// In the order in which they are written.
std::vector<Column> ColumnsOf(const Encoders& encoders, const SampleSpec& spec, const EmbedRequest& request,
                              const EmbedFolder& folder, int64_t image_size) {
  if (folder.latents) return {{"latents", keys::kLatent, RowShapeOfLatents(*folder.latents).value(), at::kFloat}};
  if (encoders.t5 != nullptr)
    return {{"text_emb", "text_encodings", {spec.context_length, encoders.t5->dim()}, at::kHalf}};
  if (encoders.vae != nullptr) {
    const int64_t side = image_size / encoders.vae->shape().stride;
    return {{"img_emb", "image_tokens", {side * side}, at::kFloat}};
  }
  const ClipConfig& clip = encoders.clip->config();
  return {request.text_encodings
              ? Column{"text_emb", "text_encodings", {clip.text().context_length(), clip.text().width()}, at::kHalf}
              : Column{"text_emb", "text_embed", {clip.embed_dim()}, at::kHalf},
          {"img_emb", "image_embed", {clip.embed_dim()}, at::kHalf}};
}

// What the folder's record says of its latents. Nothing if the encoder makes none.
absl::StatusOr<std::optional<EmbedRecord::Latents>> DescribeLatents(const Encoders& encoders, const DataConfig& data,
                                                                    const EmbedRequest& request) {
  if (encoders.vae == nullptr || encoders.vae->shape().tokens > 0) return std::nullopt;
  if (request.ordered) return BadInput("latents are stored only in rows, for shards too. Leave --layout out.");
  EmbedRecord::Latents latents;
  latents.set_channels(static_cast<int>(encoders.vae->shape().latent_dim));
  latents.set_stride(static_cast<int>(encoders.vae->shape().stride));
  ASSIGN_OR_RETURN(*latents.mutable_images(), SettingsOfLatents(data));
  RETURN_IF_ERROR(RowShapeOfLatents(latents).status());
  return latents;
}

// [samples, row_shape...], as RowShapeOfLatents has it.
at::Tensor RowsOfLatents(const Vae& vae, const at::Tensor& images, const std::vector<int64_t>& row_shape) {
  const at::NoGradGuard no_grad;
  Tensors views;
  for (int64_t view = 0; view < row_shape[0]; ++view) {
    const Vae::Posterior posterior = vae.PosteriorOf(view == 0 ? images : images.flip(3));
    views.push_back(at::stack({posterior.mean, posterior.deviation}, 1).flatten(3));
  }
  const at::Tensor rows = at::stack(views, 1);
  return at::constant_pad_nd(rows, {0, row_shape.back() - rows.size(-1)});
}

// A row with no sample stays zero.
absl::Status WriteColumn(const Path& path, const Column& column, const std::vector<int64_t>& rows) {
  std::vector<int64_t> shape = column.row_shape;
  shape.insert(shape.begin(), rows.empty() ? 0 : std::ranges::max(rows) + 1);
  std::string bytes = EncodeNpyHeader(shape, static_cast<int>(c10::elementSize(column.type)));
  const size_t start = bytes.size();
  bytes.resize(start + c10::multiply_integers(shape) * c10::elementSize(column.type));
  const at::Tensor values = at::from_blob(bytes.data() + start, shape, column.type);
  const at::Tensor places = at::tensor(rows, at::kLong);
  for (int64_t done = 0; const at::Tensor& part : column.parts) {
    values.narrow(1, 0, part.size(1)).index_copy_(0, places.narrow(0, done, part.size(0)), part);
    done += part.size(0);
  }
  RETURN_IF_ERROR(MakeFolders(path.parent_path()));
  return WriteFileAtomically(path, bytes);
}

class PartEmbedder {
 public:
  PartEmbedder(const EmbedPart& part, const EmbedFolder& folder, const OpenedData& data, const EmbedRequest& request,
               const Job& job)
      : part_(part),
        folder_(folder),
        data_(data),
        request_(request),
        job_(job),
        context_(*data.collection.context),
        columns_(ColumnsOf(data.encoders, part.layout->read_plan(), request, folder, context_.config.image_size())) {}

  // Returns the number of samples.
  absl::StatusOr<int64_t> Run(const std::function<absl::Status()>& check_folder) {
    // The next batch is decoded while the encoder has this one.
    std::future<absl::StatusOr<std::vector<Scanned>>> decoding;
    RETURN_IF_ERROR(
        ScanRecords(*part_.layout, part_.shard, request_.batch_size, [&](const std::vector<Record>& records) {
          if (request_.stop_requested()) return absl::CancelledError();
          const absl::StatusOr<std::vector<Scanned>> ready = decoding.valid() ? decoding.get() : std::vector<Scanned>();
          decoding = std::async(std::launch::async, [this, records] { return DecodeByShape(records); });
          return EncodeAll(ready);
        }));
    if (decoding.valid()) RETURN_IF_ERROR(EncodeAll(decoding.get()));
    // A part that is mostly faults is not written, or the next start would take it for done.
    RETURN_IF_ERROR(context_.skipped.CheckShare(context_.skipped.total(), context_.config.max_skipped_share()));
    RETURN_IF_ERROR(check_folder());
    ASSIGN_OR_RETURN(const std::vector<int64_t> rows, request_.ordered ? RowsByKey() : WriteMetadata());
    ASSIGN_OR_RETURN(const uint64_t digest, part_.layout->Digest(part_.shard));
    RETURN_IF_ERROR(CheckPartIsUnchanged());
    RETURN_IF_ERROR(WriteDigest(folder_.path, part_.record, digest));
    for (const Column& column : columns_)
      RETURN_IF_ERROR(WriteColumn(folder_.PathOf(part_.record, column.kind), column, rows));
    return std::ssize(keys_);
  }

 private:
  absl::Status CheckPartIsUnchanged() const {
    const DataPart& before = part_.record.data();
    ASSIGN_OR_RETURN(const std::vector<DataPart> now, StampParts(*part_.layout, {part_.shard}, /*thorough=*/true));
    if (Compare(before, now[0]) != Likeness::kChanged && before.stamp() == now[0].stamp()) return absl::OkStatus();
    return Failure("the data changed while it was being embedded: ", DescribeChange(before, now[0]),
                   ". Run the command again.");
  }

  // One batch, or for the latents of data.buckets one for each bucket that is nearest to some image.
  absl::StatusOr<std::vector<Scanned>> DecodeByShape(const std::vector<Record>& records) const {
    std::vector<Bucket> sizes = {SquareOf(context_.config)};
    std::map<int, std::vector<Record>> groups;
    if (folder_.latents && context_.config.has_buckets()) {
      ASSIGN_OR_RETURN(sizes, BucketsOf(context_.config));
      ASSIGN_OR_RETURN(const std::vector<double> ratios, AspectRatiosOf(records));
      for (size_t i = 0; i < records.size(); ++i) groups[NearestBucket(sizes, ratios[i])].push_back(records[i]);
    } else {
      groups[0] = records;
    }
    std::vector<Scanned> batches;
    for (const auto& [bucket, group] : groups) {
      ASSIGN_OR_RETURN(batches.emplace_back(), Decode(group, part_.layout->read_plan(), context_, std::nullopt,
                                                      job_.data_threads, sizes[bucket]));
    }
    return batches;
  }

  absl::Status EncodeAll(const absl::StatusOr<std::vector<Scanned>>& batches) {
    RETURN_IF_ERROR(batches.status());
    for (const Scanned& scanned : *batches) {
      if (!scanned.facts.empty()) Encode(scanned);
    }
    return absl::OkStatus();
  }

  void Encode(const Scanned& scanned) {
    TensorMap encoded = ToModelInput(scanned.batch, job_.device);
    if (folder_.latents) {
      const Vae& vae = data_.encoders.vae->ForEncoding(job_.device, job_.precision);
      encoded[keys::kLatent] = RowsOfLatents(vae, encoded.at(keys::kImage), columns_[0].row_shape);
    } else {
      encoded = data_.encoders.Encode(*MakeFamily({}), std::move(encoded), {job_.device, job_.precision});
    }
    if (encoded.contains(keys::kImageTokens)) encoded[keys::kImageTokens] += 1;
    for (Column& column : columns_) column.parts.push_back(encoded.at(column.value).to(column.type).cpu());
    for (const SampleFacts& facts : scanned.facts) {
      AddNumbers(facts.metadata);
      keys_.push_back(ToUtf8(ToCodePoints(facts.key)));
      captions_.push_back(facts.caption);
    }
  }

  // Of the next sample, so that a prior's data.filter can test what its decoder's does. NaN is a missing value.
  void AddNumbers(const SampleMetadata& metadata) {
    constexpr size_t kMostColumns = 256;
    std::vector<std::pair<std::string, double>> numbers = metadata.NumbersToCopy();
    if (metadata.width > 0) numbers.insert(numbers.begin(), {{"width", metadata.width}, {"height", metadata.height}});
    for (const auto& [name, number] : numbers) {
      const bool is_taken = absl::EqualsIgnoreCase(name, "image_path") || absl::EqualsIgnoreCase(name, "caption");
      if (is_taken || (numbers_.size() >= kMostColumns && !numbers_.contains(Printable(name)))) continue;
      std::vector<double>& column = numbers_[Printable(name)];
      column.resize(keys_.size(), NAN);
      column.push_back(number);
    }
  }

  // Both return the row of each sample.
  absl::StatusOr<std::vector<int64_t>> WriteMetadata() {
    for (auto& [name, column] : numbers_) column.resize(keys_.size(), NAN);
    RETURN_IF_ERROR(MakeFolders(request_.folder / "metadata"));
    RETURN_IF_ERROR(WriteFileAtomically(folder_.PathOf(part_.record, "metadata"),
                                        EncodeParquet({{"image_path", keys_}, {"caption", captions_}}, numbers_)));
    std::vector<int64_t> rows(keys_.size());
    std::iota(rows.begin(), rows.end(), 0);
    return rows;
  }

  absl::StatusOr<std::vector<int64_t>> RowsByKey() const {
    std::vector<int64_t> rows;
    std::set<int64_t> taken;
    for (const std::string& key : keys_) {
      const std::optional<int64_t> row = RowOfKey(key, context_.config.index_width());
      if (!row || *row >= 1000 * std::ssize(keys_) + 100000 || !taken.insert(*row).second) {
        return BadInput(
            "the last ", context_.config.index_width(), " digits of ", key, " in ", part_.shard.name,
            " give it no row of its own. Set data.index_width, or pack the data with `dalle2 convert shards`.");
      }
      rows.push_back(*row);
    }
    return rows;
  }

  const EmbedPart& part_;
  const EmbedFolder& folder_;
  const OpenedData& data_;
  const EmbedRequest& request_;
  const Job& job_;
  const DataContext& context_;
  std::vector<Column> columns_;
  std::vector<std::string> keys_;
  std::vector<std::string> captions_;
  std::map<std::string, std::vector<double>> numbers_;
};

}  // namespace

absl::StatusOr<bool> Embed(const Config& config, EmbedRequest request, const Job& job) {
  Communicator& group = *job.group;
  RETURN_IF_ERROR(OnRankZero(group, [&] { return PrepareData(config, request.folder); }));
  SampleSpec spec;  // A VAE takes images.
  if (request.encoder.vae().empty()) {
    spec = {.channels = 0,
            .optional_captions = true,
            .context_length = MakeFamily(config)->Inputs().t5_tokens,
            .always_clip_image = request.encoder.t5().empty(),
            .always_tokens = true};
  }
  spec.metadata = !request.ordered;
  Config data_only;
  *data_only.mutable_data() = config.data();
  // One folder then serves every filter, and a filter that is relaxed finds its embeddings there.
  data_only.mutable_data()->clear_filter();
  LOG_IF(INFO, !SampleFilter(config.data().filter()).empty())
      << "`embed` stores all samples. data.filter applies when they are trained on.";
  if (!config.data().has_order_version()) {
    // Stored runs depend on the folder's rows, so it keeps the listing that it began with.
    const absl::StatusOr<EmbedRecord> earlier = ReadEmbedRecord(Url(request.folder), Storage());
    const bool is_version_1 = earlier.ok() && earlier->has_format() && earlier->order_version() == 1;
    if (AnyRank(group, is_version_1)) data_only.mutable_data()->set_order_version(1);
  }
  const absl::StatusOr<OpenedData> data =
      OpenData(*MakeFamily(data_only), request.encoder, spec, request.folder, group);
  RETURN_IF_ERROR(AllReduceStatus(group, data.status()));
  const auto is_tars = [](const std::unique_ptr<Layout>& layout) { return !layout->can_seek(); };
  if (request.ordered_only_for_tars) request.ordered = std::ranges::all_of(data->collection.layouts, is_tars);
  EmbedFolder folder = {.path = request.folder, .ordered = request.ordered};
  ASSIGN_OR_RETURN(folder.latents, DescribeLatents(data->encoders, config.data(), request));
  std::optional<RunFolderLock> lock;
  RETURN_IF_ERROR(LongWorkOnRankZero(group, [&]() -> absl::Status {
    RETURN_IF_ERROR(data->collection.Check());
    ASSIGN_OR_RETURN(lock, RunFolderLock::Take(request.folder, "--out"));
    return absl::OkStatus();
  }));
  if (!request.ordered) folder.kinds.emplace_back("metadata");
  for (const Column& column :
       ColumnsOf(data->encoders, data->encoders.spec, request, folder, config.data().image_size()))
    folder.kinds.push_back(column.kind);
  ASSIGN_OR_RETURN(const std::vector<EmbedPart> parts, BringUpToDate(folder, *data, request, job));
  const Path record_path = folder.path / kEmbedRecordName;
  const absl::StatusOr<std::optional<FileInfo>> record = Storage().Stat(Url(record_path));
  group.Close();
  const auto check_folder = [&] {
    const std::optional<FileInfo> now = Storage().Stat(Url(record_path)).value_or(std::nullopt);
    if (!record.value_or(std::nullopt) || (now && now->stamp == (*record)->stamp)) return absl::OkStatus();
    return Failure(folder.path.string(),
                   " was deleted, or another `embed` has taken it over. This one writes nothing more there.");
  };

  for (size_t i = group.rank(); i < parts.size(); i += group.size()) {
    if (folder.IsDone(parts[i].record)) continue;
    const absl::StatusOr<int64_t> samples = PartEmbedder(parts[i], folder, *data, request, job).Run(check_folder);
    if (absl::IsCancelled(samples.status())) return false;
    RETURN_IF_ERROR(samples.status());
    LOG(INFO) << "Wrote " << folder.LastFileOf(parts[i].record).string() << " (" << i + 1 << " of " << parts.size()
              << "): " << WithCommas(*samples) << " samples.";
  }
  if (const std::string skipped = data->collection.context->skipped.Summary(); !skipped.empty())
    LOG(WARNING) << "Skipped " << skipped << ".";
  return true;
}

}  // namespace dalle2
