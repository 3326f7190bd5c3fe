#include "dalle2/encoders/embedding.h"

#include <future>
#include <numeric>
#include <set>

#include "absl/strings/str_format.h"
#include "dalle2/base/hash.h"
#include "dalle2/base/status.h"
#include "dalle2/base/strings.h"
#include "dalle2/config/fields.h"
#include "dalle2/data/batch.h"
#include "dalle2/data/file_names.h"
#include "dalle2/data/rows/embed_record.h"
#include "dalle2/data/scan.h"
#include "dalle2/data/tar/tar_samples.h"
#include "dalle2/encoders/open_data.h"
#include "dalle2/families/registry.h"
#include "dalle2/io/formats/npy.h"
#include "dalle2/io/formats/parquet.h"
#include "dalle2/text/encoding.h"
#include "dalle2/training/run_folder.h"
#include "dalle2/training/stepper.h"

namespace dalle2 {
namespace {

struct Unit {
  const Layout* layout;
  Shard shard;
  std::string number;  // In its files' names.
};

absl::StatusOr<std::vector<Unit>> UnitsOf(const Collection& collection, bool ordered) {
  std::vector<Unit> units;
  for (const std::unique_ptr<Layout>& layout : collection.layouts) {
    for (const Shard& shard : layout->Shards(Split::kAll))
      units.push_back({layout.get(), shard, absl::StrFormat("%06d", units.size())});
  }
  std::set<int64_t> numbers;
  for (Unit& unit : units) {
    if (!ordered) break;
    const std::optional<NumberedName> name = SplitNumber(unit.shard.name);
    if (unit.layout->Size(Split::kAll) || !name || !numbers.insert(name->number).second) {
      return BadInput("--layout=ordered needs tars with a number of their own at the end of their names, and ",
                      unit.shard.name, " is none. `dalle2 convert shards` writes such tars.");
    }
    unit.number = absl::StrFormat("%0*d", name->width, name->number);
  }
  return units;
}

absl::Status ClaimFolder(const Path& folder, const EmbedRecord& record, bool on_null_gpu) {
  RETURN_IF_ERROR(At("--out", MakeFolders(folder)));
  ASSIGN_OR_RETURN(const EmbedRecord earlier, ReadEmbedRecord(Url(folder), Storage()));
  RETURN_IF_ERROR(KeepNullGpuApart(folder, earlier.has_fingerprint(), on_null_gpu));
  if (earlier.has_fingerprint()) {
    return earlier.fingerprint() == record.fingerprint()
               ? absl::OkStatus()
               : BadInput(folder.string(),
                          " holds embeddings of other data, settings or another encoder. Give another --out.");
  }
  ASSIGN_OR_RETURN(const std::vector<std::string> names, ListFolder(folder));
  for (const std::string& name : names) {
    if (name.starts_with("img_emb") || name.starts_with("text_emb") || name == "metadata")
      return BadInput(folder.string(), " already holds ", name, ", which `embed` did not write. Give another --out.");
  }
  return WriteFileAtomically(folder / kEmbedRecordName, PrintText(record));
}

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
                              int64_t image_size) {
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

class UnitEmbedder {
 public:
  UnitEmbedder(const Unit& unit, const OpenedData& data, const EmbedRequest& request, const Job& job)
      : unit_(unit),
        data_(data),
        request_(request),
        job_(job),
        context_(*data.collection.context),
        columns_(ColumnsOf(data.encoders, unit.layout->read_plan(), request, context_.config.image_size())) {}

  Path LastFile() const { return PathOf(columns_.back().kind); }

  Path PathOf(const std::string& kind, std::string_view extension = ".npy") const {
    return (request_.ordered ? request_.folder : request_.folder / kind) /
           absl::StrCat(kind, "_", unit_.number, extension);
  }

  // Returns the number of samples.
  absl::StatusOr<int64_t> Run() {
    // The next batch is decoded while the encoder has this one.
    std::future<absl::StatusOr<Scanned>> decoding;
    RETURN_IF_ERROR(
        ScanRecords(*unit_.layout, unit_.shard, request_.batch_size, [&](const std::vector<Record>& records) {
          if (request_.stop_requested()) return absl::CancelledError();
          const absl::StatusOr<Scanned> ready = decoding.valid() ? decoding.get() : Scanned();
          decoding = std::async(std::launch::async, [this, records] {
            return Decode(records, unit_.layout->read_plan(), context_, std::nullopt, job_.data_threads);
          });
          return Encode(ready);
        }));
    if (decoding.valid()) RETURN_IF_ERROR(Encode(decoding.get()));
    ASSIGN_OR_RETURN(const std::vector<int64_t> rows, request_.ordered ? RowsByKey() : WriteMetadata());
    for (const Column& column : columns_) RETURN_IF_ERROR(WriteColumn(PathOf(column.kind), column, rows));
    return std::ssize(keys_);
  }

 private:
  absl::Status Encode(const absl::StatusOr<Scanned>& scanned) {
    if (!scanned.ok() || scanned->facts.empty()) return scanned.status();
    TensorMap encoded = data_.encoders.Encode(*MakeFamily({}), ToModelInput(scanned->batch, job_.device),
                                              {job_.device, job_.precision});
    if (encoded.contains(keys::kImageTokens)) encoded[keys::kImageTokens] += 1;
    for (Column& column : columns_) column.parts.push_back(encoded.at(column.value).to(column.type).cpu());
    for (const SampleFacts& facts : scanned->facts) {
      keys_.push_back(ToUtf8(ToCodePoints(facts.key)));
      captions_.push_back(facts.caption);
    }
    return absl::OkStatus();
  }

  // Both return the row of each sample.
  absl::StatusOr<std::vector<int64_t>> WriteMetadata() const {
    RETURN_IF_ERROR(MakeFolders(request_.folder / "metadata"));
    RETURN_IF_ERROR(WriteFileAtomically(PathOf("metadata", ".parquet"),
                                        EncodeParquet({{"image_path", keys_}, {"caption", captions_}})));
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
            "the last ", context_.config.index_width(), " digits of ", key, " in ", unit_.shard.name,
            " give it no row of its own. Set data.index_width, or pack the data with `dalle2 convert shards`.");
      }
      rows.push_back(*row);
    }
    return rows;
  }

  const Unit& unit_;
  const OpenedData& data_;
  const EmbedRequest& request_;
  const Job& job_;
  const DataContext& context_;
  std::vector<Column> columns_;
  std::vector<std::string> keys_;
  std::vector<std::string> captions_;
};

EmbedRecord RecordOf(const OpenedData& data, const std::vector<Unit>& units, const EmbedRequest& request) {
  const DataConfig& config = data.collection.context->config;
  EmbedRecord record;
  record.set_format(kEmbedFormat);
  record.mutable_frozen()->Assign(data.frozen.begin(), data.frozen.end());
  uint64_t hash = Hash(0, absl::StrCat(request.ordered, request.text_encodings, config.index_width(),
                                       config.picture_extension(), PrintText(config.captions())));
  if (data.encoders.t5 != nullptr) hash = Hash(hash, units[0].layout->read_plan().context_length);
  if (data.encoders.vae != nullptr) hash = Hash(Hash(hash, config.image_size()), config.fit());
  for (const FrozenModel& model : data.frozen) hash = Hash(hash, model.fingerprint());
  // Ordered files are numbered as their shards are, so more shards may come later.
  for (size_t i = 0; i < units.size() && !request.ordered; ++i) hash = Hash(hash, units[i].shard.id);
  record.set_fingerprint(hash);
  return record;
}

}  // namespace

absl::StatusOr<bool> Embed(const Config& config, const EmbedRequest& request, const Job& job) {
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
  Config data_only;
  *data_only.mutable_data() = config.data();
  const absl::StatusOr<OpenedData> data = OpenData(*MakeFamily(data_only), request.encoder, spec, request.folder);
  RETURN_IF_ERROR(AllReduceStatus(group, data.status()));
  const absl::StatusOr<std::vector<Unit>> units = UnitsOf(data->collection, request.ordered);
  RETURN_IF_ERROR(AllReduceStatus(group, units.status()));
  std::optional<File> lock;
  RETURN_IF_ERROR(OnRankZero(group, [&]() -> absl::Status {
    RETURN_IF_ERROR(data->collection.Check());
    ASSIGN_OR_RETURN(lock, LockRunFolder(request.folder));
    return ClaimFolder(request.folder, RecordOf(*data, *units, request), job.on_null_gpu);
  }));
  group.Close();

  for (size_t i = group.rank(); i < units->size(); i += group.size()) {
    UnitEmbedder embedder((*units)[i], *data, request, job);
    if (Exists(embedder.LastFile())) continue;
    const absl::StatusOr<int64_t> samples = embedder.Run();
    if (absl::IsCancelled(samples.status())) return false;
    RETURN_IF_ERROR(samples.status());
    LOG(INFO) << "Wrote " << embedder.LastFile().string() << " (" << i + 1 << " of " << units->size()
              << "): " << WithCommas(*samples) << " samples.";
    const SkipLog& log = data->collection.context->skipped;
    RETURN_IF_ERROR(log.CheckShare(log.total(), config.data().max_skipped_share()));
  }
  if (const std::string skipped = data->collection.context->skipped.Summary(); !skipped.empty())
    LOG(WARNING) << "Skipped " << skipped << ".";
  return true;
}

}  // namespace dalle2
