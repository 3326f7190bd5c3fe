#include "dalle2/data/rows/embed_record.h"

#include <set>

#include "absl/strings/numbers.h"
#include "dalle2/base/status.h"
#include "dalle2/config/fields.h"
#include "dalle2/data/buckets.h"
#include "dalle2/data/identity.h"
#include "dalle2/data/shard_files.h"

namespace dalle2 {
namespace {

std::string DigestFile(const EmbedRecord::Part& part) { return ".digests/" + part.number(); }

// The changes between one source of the record and the layout. Nothing if they have no part in common.
absl::StatusOr<std::optional<std::vector<std::string>>> ChangesSince(const StoredEmbeddings& stored, int source,
                                                                     const Layout& layout, const std::string& location,
                                                                     const DataContext& context) {
  std::map<uint64_t, const EmbedRecord::Part*> by_id;
  for (const EmbedRecord::Part& part : stored.record.parts()) {
    if (part.source() == source) by_id[part.data().id()] = &part;
  }
  const std::vector<Shard> shards = layout.Parts(CutsOf(stored.record, source));
  ASSIGN_OR_RETURN(const std::vector<DataPart> stamps, StampParts(layout, shards, /*thorough=*/false));
  std::vector<PartPair> pairs;
  for (size_t i = 0; i < shards.size(); ++i) {
    const auto found = by_id.find(shards[i].id);
    if (found == by_id.end()) continue;
    const auto digest = [&, part = found->second] { return ReadDigest(stored.folder, *part, context.storage); };
    pairs.push_back({shards[i], found->second->data(), stamps[i], digest});
  }
  if (pairs.empty()) return std::nullopt;
  return FindChanges(layout, pairs, /*moved=*/stored.record.locations(source) != location, context.config);
}

absl::Status CheckNoShardIsNew(const StoredEmbeddings& stored, const Layout& layout, const DataContext& context) {
  std::set<uint64_t> embedded;
  for (const EmbedRecord::Part& part : stored.record.parts()) embedded.insert(part.split_id());
  for (const Shard& shard : layout.Parts({})) {
    if (shard.first_place || embedded.contains(shard.split_id)) continue;
    return ReportMissing(absl::StrCat(stored.folder, " has no embeddings of ", shard.name), "Run `dalle2 embed` again",
                         context);
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<EmbedRecord> ReadEmbedRecord(const Url& folder, const Storage& storage) {
  const Url url = folder / kEmbedRecordName;
  EmbedRecord record;
  ASSIGN_OR_RETURN(const bool exists, storage.Has(url));
  if (!exists) return record;
  ASSIGN_OR_RETURN(const std::string text, storage.Read(url, 0, 1 << 30));
  const absl::Status parsed = ParseText(text, url.Shown(), record);
  if (record.format() > kFormatOfLargeRows)
    return BadInput(url, " has format ", record.format(), ". Use a newer dalle2.");
  RETURN_IF_ERROR(parsed);
  for (const EmbedRecord::Part& part : record.parts()) {
    const bool is_number = std::ranges::all_of(part.number(), absl::ascii_isdigit);
    if (int64_t number = 0; !is_number || !absl::SimpleAtoi(part.number(), &number) || part.source() < 0 ||
                            part.source() >= record.locations_size())
      return BadInput(url, " is damaged. Restore it, or run `dalle2 embed` with a new --out.");
  }
  return record;
}

absl::StatusOr<uint64_t> ReadDigest(const Url& folder, const EmbedRecord::Part& part, const Storage& storage) {
  ASSIGN_OR_RETURN(const bool exists, storage.Has(folder / DigestFile(part)));
  if (!exists) return 0;
  ASSIGN_OR_RETURN(const std::string text, storage.Read(folder / DigestFile(part), 0, 64));
  uint64_t digest = 0;
  return absl::SimpleAtoi(text, &digest) ? digest : 0;
}

absl::Status WriteDigest(const Path& folder, const EmbedRecord::Part& part, uint64_t digest) {
  const Path path = folder / DigestFile(part);
  RETURN_IF_ERROR(MakeFolders(path.parent_path()));
  return WriteFileAtomically(path, absl::StrCat(digest, "\n"));
}

absl::StatusOr<std::vector<int64_t>> RowShapeOfLatents(const EmbedRecord::Latents& latents) {
  const DataConfig& images = latents.images();
  ASSIGN_OR_RETURN(std::vector<Bucket> sizes, BucketsOf(images));
  if (sizes.empty()) sizes = {SquareOf(images)};
  int64_t places = 0;
  for (const Bucket& size : sizes) {
    if (size.width % latents.stride() != 0 || size.height % latents.stride() != 0) {
      return BadInput("the images are ", size.name(), ", and the VAE has a latent for each ", latents.stride(),
                      " pixels. Both sides must be multiples of that.");
    }
    places = std::max(places, size.pixels() / latents.stride() / latents.stride());
  }
  return std::vector<int64_t>{images.flip() ? 2 : 1, 2, latents.channels(), places};
}

std::vector<double> CutsOf(const EmbedRecord& record, int source) {
  std::vector<double> cuts;
  for (const EmbedRecord::Part& part : record.parts()) {
    if (part.source() == source && part.has_first_place()) cuts.push_back(part.first_place());
  }
  std::ranges::sort(cuts);
  return cuts;
}

absl::StatusOr<StoredEmbeddings> StoredEmbeddings::Open(const Url& folder, const Storage& storage) {
  ASSIGN_OR_RETURN(EmbedRecord record, ReadEmbedRecord(folder, storage));
  return StoredEmbeddings{folder, std::move(record)};
}

bool StoredEmbeddings::IdentifiesShards(const DataContext& context) const {
  const bool has_shards = std::ranges::any_of(record.parts(), &EmbedRecord::Part::has_split_id);
  return has_shards && record.order_version() > 1 && context.config.order_version() > 1;
}

absl::Status StoredEmbeddings::CheckMadeOf(const Layout& layout, const std::string& location,
                                           const DataContext& context) const {
  if (context.config.trust_embeddings()) return absl::OkStatus();
  if (is_keyed && IdentifiesShards(context)) RETURN_IF_ERROR(CheckNoShardIsNew(*this, layout, context));
  // The embeddings of a mix serve each of its sources.
  std::vector<std::string> changes;
  for (int source = 0; source < record.locations_size(); ++source) {
    ASSIGN_OR_RETURN(const auto found, ChangesSince(*this, source, layout, location, context));
    if (found && found->empty()) return absl::OkStatus();
    if (found && (changes.empty() || record.locations(source) == location)) changes = *found;
  }
  if (changes.empty()) return absl::OkStatus();
  // Another data.order_version may list other images of the very same data.
  if (record.order_version() != context.config.order_version()) {
    context.skipped.Remark(
        "embeddings of another listing",
        absl::StrCat("the embeddings in ", folder, " were made with data.order_version=", record.order_version(),
                     ", and do not fit the data as it is listed now: ", JoinChanges(changes)));
    return absl::OkStatus();
  }
  return BadInput(
      "the embeddings in ", folder, " were made of other data than data.url now has: ", JoinChanges(changes),
      ". Run `dalle2 embed` again, which redoes only what has changed. If each key still has the same image, "
      "as in a resized copy, set data.trust_embeddings=true.");
}

absl::Status StoredEmbeddings::CheckFinished(const std::map<int64_t, Url>& numbers, const DataContext& context) const {
  const auto is_missing = [&](const EmbedRecord::Part& part) { return !numbers.contains(std::stoll(part.number())); };
  const int64_t missing = std::ranges::count_if(record.parts(), is_missing);
  if (missing == 0) return absl::OkStatus();
  return ReportMissing(absl::StrCat(folder, " lacks ", missing, " of its ", record.parts_size(), " files"),
                       kFinishEmbed, context);
}

std::vector<FrozenModel> MakersOf(const std::vector<StoredEmbeddings>& stored) {
  std::vector<FrozenModel> frozen;
  for (const StoredEmbeddings& one : stored)
    frozen.insert(frozen.end(), one.record.frozen().begin(), one.record.frozen().end());
  return frozen;
}

}  // namespace dalle2
