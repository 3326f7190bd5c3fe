#include "dalle2/encoders/embed_folder.h"

#include <ranges>
#include <set>

#include "absl/strings/str_format.h"
#include "dalle2/base/hash.h"
#include "dalle2/base/status.h"
#include "dalle2/config/fields.h"
#include "dalle2/data/identity.h"
#include "dalle2/data/rows/embed_record.h"
#include "dalle2/data/rows/large_rows.h"
#include "dalle2/encoders/stored_outputs.h"
#include "dalle2/io/formats/npy.h"
#include "dalle2/io/formats/parquet.h"
#include "dalle2/training/run_folder.h"

namespace dalle2 {
namespace {

using Part = EmbedRecord::Part;
using PartKey = std::pair<int, uint64_t>;

PartKey KeyOf(const Part& part) { return {part.source(), part.data().id()}; }

uint64_t FingerprintOfSettings(const OpenedData& data, const EmbedRequest& request) {
  const DataConfig& config = data.collection.context->config;
  uint64_t hash = Hash(0, absl::StrCat(request.ordered, request.text_encodings, config.index_width(),
                                       config.picture_extension(), PrintText(config.captions())));
  if (data.encoders.t5 != nullptr) hash = Hash(hash, data.collection.layouts[0]->read_plan().context_length);
  if (data.encoders.vae != nullptr) hash = Hash(Hash(hash, config.image_size()), config.fit());
  if (data.encoders.vae != nullptr && data.encoders.vae->shape().tokens == 0)
    hash = Hash(hash, PrintText(SettingsOfLatents(config).value()));
  for (const FrozenModel& model : data.frozen) hash = Hash(hash, model.fingerprint());
  return hash;
}

// Format 1 also hashed the shards' ids, unless the layout was `ordered`.
uint64_t FingerprintInFormat1(const OpenedData& data, const EmbedRequest& request) {
  uint64_t hash = FingerprintOfSettings(data, request);
  if (request.ordered) return hash;
  for (const std::unique_ptr<Layout>& layout : data.collection.layouts) {
    for (const Shard& shard : layout->Shards(Split::kAll)) hash = Hash(hash, shard.id);
  }
  return hash;
}

// Returns the folder's record, which is empty for a new folder.
absl::StatusOr<EmbedRecord> Claim(const OpenedData& data, const EmbedRequest& request, bool on_null_gpu) {
  const Path& folder = request.folder;
  ASSIGN_OR_RETURN(EmbedRecord earlier, ReadEmbedRecord(Url(folder), Storage()));
  RETURN_IF_ERROR(KeepNullGpuApart(folder, earlier.has_fingerprint(), on_null_gpu));
  if (earlier.has_fingerprint()) {
    const uint64_t fingerprint =
        earlier.format() == 1 ? FingerprintInFormat1(data, request) : FingerprintOfSettings(data, request);
    if (earlier.fingerprint() == fingerprint) return earlier;
    return BadInput(folder.string(), " holds embeddings of other ", earlier.format() == 1 ? "data, " : "",
                    "settings or another encoder. Give another --out.");
  }
  ASSIGN_OR_RETURN(const std::vector<std::string> names, ListFolder(folder));
  for (const std::string& name : names) {
    if (name.starts_with("img_emb") || name.starts_with("text_emb") || name == "metadata" || name == "latents")
      return BadInput(folder.string(), " already holds ", name, ", which `embed` did not write. Give another --out.");
  }
  return earlier;
}

// An ordered file has its tar's number. Any other part keeps the number that it had, or gets the next one.
absl::StatusOr<std::vector<EmbedPart>> ListParts(const Collection& collection, const EmbedRecord& earlier,
                                                 bool ordered) {
  std::map<PartKey, std::string> numbers;
  int64_t next = 0;
  for (const Part& part : earlier.parts()) {
    numbers[KeyOf(part)] = part.number();
    next = std::max<int64_t>(next, std::stoll(part.number()) + 1);
  }
  std::vector<EmbedPart> parts;
  std::set<int64_t> tar_numbers;
  for (int source = 0; source < std::ssize(collection.layouts); ++source) {
    const Layout& layout = *collection.layouts[source];
    for (const Shard& shard : layout.Parts(CutsOf(earlier, source))) {
      Part part;
      part.set_source(source);
      part.mutable_data()->set_id(shard.id);
      if (shard.first_place) part.set_first_place(*shard.first_place);
      if (!shard.first_place) part.set_split_id(shard.split_id);
      if (ordered) {
        const std::optional<NumberedName> name = collection.context->NumberIn(shard.name);
        if (layout.can_seek() || !name || !tar_numbers.insert(name->number).second) {
          return BadInput("--layout=ordered needs tars with a number of their own at the end of their names, and ",
                          shard.name, " is none. `dalle2 convert shards` writes such tars.");
        }
        part.set_number(absl::StrFormat("%0*d", name->width, name->number));
      } else {
        part.set_number(numbers.contains(KeyOf(part)) ? numbers.at(KeyOf(part)) : absl::StrFormat("%06d", next++));
      }
      parts.push_back({&layout, shard, part});
    }
  }
  return parts;
}

bool IsWhole(const Path& file) {
  const Storage storage;
  if (file.extension() == ".parquet") return ParquetFile::Open(Url(file), storage).ok();
  const absl::StatusOr<NpyRows> rows = NpyRows::Open(Url(file), storage);
  return rows.ok() && rows->whole_rows() == rows->shape()[0];
}

class Updater {
 public:
  Updater(const EmbedFolder& folder, const EmbedRecord& earlier) : folder_(folder), earlier_(earlier) {
    for (const Part& part : earlier.parts()) by_number_[part.number()] = &part;
  }

  // Stamps the part. If its files exist and were made of other data, it says what has changed. Otherwise "".
  absl::StatusOr<std::string> Examine(EmbedPart& part) const {
    ASSIGN_OR_RETURN(const std::vector<DataPart> stamps, StampParts(*part.layout, {part.shard}, /*thorough=*/true));
    const DataPart& now = *part.record.mutable_data() = stamps[0];
    if (!folder_.IsDone(part.record)) return "";
    for (const std::string& kind : folder_.kinds) {
      const Path file = folder_.PathOf(part.record, kind);
      if (!IsWhole(file)) return absl::StrCat(file.string(), " is missing or cut short");
    }
    const auto found = by_number_.find(part.record.number());
    if (found == by_number_.end()) return ExamineUnrecorded(part.record);
    const DataPart& before = found->second->data();
    const Likeness likeness = Compare(before, now);
    if (likeness != Likeness::kInDoubt) return likeness == Likeness::kSame ? "" : DescribeChange(before, now);
    // A command gives no stamp, and reading all shards again at each resume would cost as much as the work itself.
    if (now.bytes() == 0 && now.stamp() == 0 && earlier_.parts_size() > kMostPartsToReread) return "";
    ASSIGN_OR_RETURN(const uint64_t digest_before, ReadDigest(Url(folder_.path), part.record, Storage()));
    ASSIGN_OR_RETURN(const uint64_t digest, digest_before == 0 ? 0 : part.layout->Digest(part.shard));
    return digest != 0 && digest == digest_before ? "" : DescribeChange(before, now);
  }

  // Keeps the record's parts that the data no longer has, if their files can do no harm.
  absl::Status KeepOtherParts(EmbedRecord& record) const {
    std::map<std::string, const Part*> others = by_number_;
    for (const Part& part : record.parts()) others.erase(part.number());
    for (const auto& [number, part] : others) {
      if (folder_.ordered) {
        // Each is used only with the tar of its number, and jobs may embed a range of tars each.
        *record.add_parts() = *part;
        record.mutable_parts()->rbegin()->set_source(std::min(part->source(), record.locations_size() - 1));
      } else if (folder_.IsDone(*part)) {
        return BadInput(folder_.LastFileOf(*part).string(), " holds embeddings of other data: ",
                        part->data().name().empty() ? "images" : part->data().name(),
                        ", which data.url no longer has. Add that to data.url, delete the files of that number, or "
                        "give another --out.");
      }
    }
    return absl::OkStatus();
  }

 private:
  static constexpr int kMostPartsToReread = 16;

  // Format 1 did not record the data. Its files are taken to be up to date unless the data is newer.
  absl::StatusOr<std::string> ExamineUnrecorded(const Part& part) const {
    if (!part.data().has_newest()) return "";
    ASSIGN_OR_RETURN(const auto times, Storage().StatAll({Url(part.data().newest()), Url(folder_.LastFileOf(part))}));
    const bool is_newer = times[0].value_or(FileInfo()).stamp > times[1].value_or(FileInfo()).stamp;
    return is_newer ? absl::StrCat(part.data().newest(), " is newer than its embeddings") : "";
  }

  const EmbedFolder& folder_;
  const EmbedRecord& earlier_;
  std::map<std::string, const Part*> by_number_;
};

// The ranks share the work, since a part that is in doubt must be read. They meet after each round, so that none waits
// for longer than parallel.timeout_s. Returns each part's change.
absl::StatusOr<std::vector<std::string>> ExamineTogether(const Updater& updater, Communicator& group,
                                                         std::vector<EmbedPart>& parts) {
  std::vector<std::string> changes(parts.size());
  for (size_t first = 0; first < parts.size(); first += group.size()) {
    const size_t own = first + group.rank();
    const absl::StatusOr<std::string> change = own < parts.size() ? updater.Examine(parts[own]) : "";
    RETURN_IF_ERROR(AllReduceStatus(group, change.status()));
    const std::vector<std::string> all_changes = group.AllGather(*change);
    const std::vector<std::string> records =
        group.AllGather(own < parts.size() ? parts[own].record.SerializeAsString() : "");
    for (size_t i = first; i < std::min(first + group.size(), parts.size()); ++i) {
      changes[i] = all_changes[i - first];
      CHECK(parts[i].record.ParseFromString(records[i - first]));
    }
  }
  return changes;
}

}  // namespace

Path EmbedFolder::PathOf(const EmbedRecord::Part& part, std::string_view kind) const {
  return (ordered ? path : path / kind) /
         absl::StrCat(kind, "_", part.number(), kind == "metadata" ? ".parquet" : ".npy");
}

absl::StatusOr<std::vector<EmbedPart>> BringUpToDate(const EmbedFolder& folder, const OpenedData& data,
                                                     const EmbedRequest& request, const Job& job) {
  Communicator& group = *job.group;
  const auto claim = [&]() -> absl::StatusOr<std::string> {
    ASSIGN_OR_RETURN(const EmbedRecord record, Claim(data, request, job.on_null_gpu));
    return record.SerializeAsString();
  };
  ASSIGN_OR_RETURN(const std::string bytes, FromRankZero(group, claim));
  EmbedRecord earlier;
  CHECK(earlier.ParseFromString(bytes));
  absl::StatusOr<std::vector<EmbedPart>> parts = ListParts(data.collection, earlier, request.ordered);
  RETURN_IF_ERROR(AllReduceStatus(group, parts.status()));
  const Updater updater(folder, earlier);
  ASSIGN_OR_RETURN(const std::vector<std::string> changes, ExamineTogether(updater, group, *parts));

  RETURN_IF_ERROR(OnRankZero(group, [&]() -> absl::Status {
    EmbedRecord record;
    const bool has_large_rows = folder.latents || (data.encoders.t5 != nullptr && !folder.ordered);
    record.set_format(has_large_rows ? kFormatOfLargeRows : kEmbedFormat);
    if (folder.latents) *record.mutable_latents() = *folder.latents;
    record.set_order_version(data.collection.context->config.order_version());
    record.set_fingerprint(FingerprintOfSettings(data, request));
    record.mutable_frozen()->Assign(data.frozen.begin(), data.frozen.end());
    if (folder.latents || data.encoders.t5 != nullptr) {
      for (FrozenModel& model : *record.mutable_frozen()) model.set_stamp(StampOfModel(model.source()));
    }
    for (const DataConfig::Source& source : SourcesOf(data.collection.context->config))
      record.add_locations(LocationOf(source));
    for (const EmbedPart& part : *parts) *record.add_parts() = part.record;
    for (Part& part : *record.mutable_parts()) part.mutable_data()->clear_newest();
    RETURN_IF_ERROR(updater.KeepOtherParts(record));
    std::vector<std::string> reasons;
    for (size_t i = 0; i < parts->size(); ++i) {
      if (changes[i].empty()) continue;
      reasons.push_back(changes[i]);
      for (const std::string& kind : std::views::reverse(folder.kinds))
        RETURN_IF_ERROR(RemoveTree(folder.PathOf((*parts)[i].record, kind)));
    }
    LOG_IF(INFO, !reasons.empty()) << "The data or the folder has changed, so " << reasons.size() << " of its "
                                   << parts->size() << " parts are embedded again: " << JoinChanges(reasons) << ".";
    if (data.encoders.t5 != nullptr) {
      const at::Tensor empty = data.encoders.t5->EncodeEmptyCaption();
      const std::span<const float> values(empty.data_ptr<float>(), empty.numel());
      RETURN_IF_ERROR(WriteFileAtomically(folder.path / kEmptyCaptionFile, EncodeNpy(empty.sizes().vec(), values)));
    }
    return WriteFileAtomically(folder.path / kEmbedRecordName, PrintText(record));
  }));
  return parts;
}

}  // namespace dalle2
