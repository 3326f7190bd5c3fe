#include "dalle2/data/loader/census.h"

#include <map>

#include "dalle2/base/hash.h"
#include "dalle2/base/parallel.h"
#include "dalle2/base/status.h"
#include "dalle2/base/strings.h"
#include "dalle2/data/identity.h"
#include "dalle2/data/loader/bucket_order.h"

namespace dalle2 {
namespace {

// A command does not tell a shard's size, so it is read as far as the budget goes. The answer is then the same
// wherever the data is.
absl::StatusOr<bool> FitsBudget(const Layout& layout, const std::vector<Shard>& shards, const DataConfig& config,
                                std::vector<DataPart>& parts) {
  int64_t left = CountingBudget(config);
  for (const DataPart& part : parts) left -= CostOfReading(part);
  for (size_t i = 0; i < parts.size() && left >= 0; ++i) {
    if (parts[i].bytes() > 0) continue;
    left += CostOfReading(parts[i]);
    ASSIGN_OR_RETURN(const int64_t bytes, layout.MeasureBytes(shards[i], left + 1));
    if (bytes > left) return false;
    parts[i].set_bytes(bytes);
    left -= CostOfReading(parts[i]);
  }
  return left >= 0;
}

absl::StatusOr<std::vector<int64_t>> CountTrainingSamples(const Layout& layout) {
  const std::vector<Shard> shards = layout.Shards(Split::kTrain);
  std::vector<int64_t> counts(shards.size());
  RETURN_IF_ERROR(ForEachInParallel(std::ssize(shards), kWaitingThreads, [&](int64_t i) -> absl::Status {
    ASSIGN_OR_RETURN(const std::unique_ptr<ShardReader> reader, layout.Open(shards[i], 0, std::nullopt));
    for (;; ++counts[i]) {
      ASSIGN_OR_RETURN(const std::optional<Record> record, reader->Next());
      if (!record) return absl::OkStatus();
    }
  }));
  return counts;
}

// Another encoder, or rows in another order, show in the first rows of a few files. This gives their digests by name.
absl::StatusOr<std::map<std::string, uint64_t>> ProbeEmbeddings(const Layout& layout, const Storage& storage) {
  constexpr size_t kMostFiles = 32;
  constexpr int64_t kBytes = 64 << 10;
  const std::vector<Url> files = layout.EmbeddingFiles();
  std::map<std::string, uint64_t> digests;
  for (size_t i = 0; i < std::min(files.size(), kMostFiles); ++i) {
    ASSIGN_OR_RETURN(const std::string start, storage.Read(files[i], 0, kBytes));
    digests[files[i].name()] = Hash(digests[files[i].name()], start);
  }
  return digests;
}

template <typename Parts>
int64_t ImagesIn(const Parts& parts) {
  int64_t images = 0;
  for (const DataPart& part : parts) images += part.images();
  return images;
}

}  // namespace

absl::StatusOr<DataIdentity::Source> TakeCensus(const Layout& layout, const std::string& location,
                                                const DataContext& context) {
  const DataConfig& config = context.config;
  const std::vector<Shard> shards = layout.Parts({});
  ASSIGN_OR_RETURN(std::vector<DataPart> parts, StampParts(layout, shards, /*thorough=*/false));
  ASSIGN_OR_RETURN(const bool is_small, FitsBudget(layout, shards, config, parts));
  DataIdentity::Source census;
  if (is_small && !layout.can_seek() && config.order_version() > 1) {
    ASSIGN_OR_RETURN(const std::vector<int64_t> counts, CountTrainingSamples(layout));
    census.mutable_shard_samples()->Assign(counts.begin(), counts.end());
  }
  RETURN_IF_ERROR(ForEachInParallel(is_small ? std::ssize(parts) : 0, kWaitingThreads, [&](int64_t i) -> absl::Status {
    ASSIGN_OR_RETURN(const uint64_t digest, layout.Digest(shards[i]));
    parts[i].set_digest(digest);
    return absl::OkStatus();
  }));
  ASSIGN_OR_RETURN(const auto embeddings, ProbeEmbeddings(layout, context.storage));
  for (const auto& [name, digest] : embeddings) {
    DataPart& file = *census.add_embeddings();
    file.set_name(name);
    file.set_digest(digest);
  }
  if (config.has_buckets()) {
    ASSIGN_OR_RETURN(const std::vector<Bucket> buckets, BucketsOf(config));
    ASSIGN_OR_RETURN(const std::vector<int64_t> counts, CountBuckets(layout, buckets));
    census.mutable_bucket_samples()->Assign(counts.begin(), counts.end());
  }
  census.set_location(location);
  for (DataPart& part : parts) part.clear_newest();
  census.mutable_parts()->Assign(parts.begin(), parts.end());
  return census;
}

absl::StatusOr<std::vector<std::string>> ChangesSinceCensus(const Layout& layout, const std::string& location,
                                                            const DataContext& context, DataIdentity::Source& saved) {
  const std::vector<Shard> shards = layout.Parts({});
  ASSIGN_OR_RETURN(const std::vector<DataPart> parts, StampParts(layout, shards, /*thorough=*/false));
  if (const bool is_folder = ImagesIn(parts) > 0; is_folder != (ImagesIn(saved.parts()) > 0))
    return std::vector{
        absl::StrCat(is_folder ? "it is" : "it is no longer", " a folder of images", is_folder ? " now" : "")};
  if (const int64_t images = ImagesIn(parts); images != ImagesIn(saved.parts()))
    return std::vector{
        absl::StrCat("it has ", WithCommas(images), " images, and had ", WithCommas(ImagesIn(saved.parts())))};

  std::map<uint64_t, DataPart*> by_id;
  for (DataPart& part : *saved.mutable_parts()) by_id[part.id()] = &part;
  std::map<uint64_t, DataPart*> gone = by_id;
  std::vector<std::string> changes;
  std::vector<PartPair> pairs;
  for (size_t i = 0; i < parts.size(); ++i) {
    if (const auto before = gone.extract(parts[i].id())) {
      pairs.push_back({shards[i], *before.mapped(), parts[i], [digest = before.mapped()->digest()] { return digest; }});
    } else {
      changes.push_back(absl::StrCat(parts[i].name(), " is new"));
    }
  }
  for (const auto& [id, part] : gone) changes.push_back(absl::StrCat(part->name(), " is gone"));
  if (!changes.empty()) return changes;
  ASSIGN_OR_RETURN(changes, FindChanges(layout, pairs, /*moved=*/saved.location() != location, context.config));
  if (!changes.empty()) return changes;
  ASSIGN_OR_RETURN(const auto embeddings, ProbeEmbeddings(layout, context.storage));
  for (const DataPart& before : saved.embeddings()) {
    const auto now = embeddings.find(before.name());
    if (now != embeddings.end() && now->second != before.digest())
      changes.push_back(absl::StrCat(before.name(), " has other embeddings"));
  }
  if (!changes.empty()) return changes;
  saved.set_location(location);
  for (const DataPart& part : parts) by_id.at(part.id())->set_stamp(part.stamp());
  return changes;
}

}  // namespace dalle2
