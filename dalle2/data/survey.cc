#include "dalle2/data/survey.h"

#include "absl/synchronization/mutex.h"
#include "dalle2/base/hash.h"
#include "dalle2/base/parallel.h"
#include "dalle2/base/status.h"
#include "dalle2/data/batch.h"
#include "dalle2/data/buckets.h"
#include "dalle2/data/scan.h"
#include "dalle2/io/formats/npy.h"
#include "dalle2/io/image/image.h"

namespace dalle2 {
namespace {

absl::Status WriteSample(const Scanned& scanned, int64_t row, const std::string& stem) {
  for (const char* name : {keys::kImage, keys::kClipImage}) {
    if (!scanned.batch.contains(name)) continue;
    const at::Tensor pixels = scanned.batch.at(name)[row];
    const uint8_t* data = pixels.data_ptr<uint8_t>();
    const auto height = static_cast<int>(pixels.size(0));
    const auto width = static_cast<int>(pixels.size(1));
    RETURN_IF_ERROR(WriteFileAtomically(
        stem + ".png", EncodePng({width, height, static_cast<int>(pixels.size(2)), {data, data + pixels.numel()}})));
    break;
  }
  const bool has_tokens = scanned.batch.contains(keys::kImageTokens);
  if (has_tokens || scanned.batch.contains(keys::kImageEmbed)) {
    // Tokens are written as they are stored.
    const at::Tensor embed = has_tokens ? scanned.batch.at(keys::kImageTokens)[row].to(at::kFloat) + 1
                                        : scanned.batch.at(keys::kImageEmbed)[row];
    RETURN_IF_ERROR(WriteFileAtomically(
        stem + ".npy", EncodeNpy(embed.sizes().vec(), {embed.data_ptr<float>(), static_cast<size_t>(embed.numel())})));
  }
  return WriteFileAtomically(stem + ".txt", scanned.facts[row].caption + "\n");
}

double AspectRatioOf(const SampleFacts& facts) { return static_cast<double>(facts.width) / facts.height; }

// The usable ones of `records`, each alone and in its nearest bucket, if there are buckets.
absl::StatusOr<std::vector<Scanned>> DecodeToDump(const std::vector<Record>& records, const ReadPlan& plan,
                                                  const DataContext& context, uint64_t seed) {
  ASSIGN_OR_RETURN(const std::vector<Bucket> buckets, BucketsOf(context.config));
  std::vector<Scanned> parts;
  if (buckets.empty() || plan.channels == 0) {
    ASSIGN_OR_RETURN(parts.emplace_back(), Decode(records, plan, context, seed, 1));
    return parts;
  }
  for (const Record& record : records) {
    ASSIGN_OR_RETURN(const Scanned square, Decode({record}, plan, context, std::nullopt, 1));
    if (square.facts.empty()) continue;
    const Bucket& nearest = buckets[NearestBucket(buckets, AspectRatioOf(square.facts[0]))];
    ASSIGN_OR_RETURN(parts.emplace_back(),
                     Decode({record}, plan, context, Hash(seed, square.facts[0].key), 1, nearest));
  }
  return parts;
}

void Count(const Scanned& scanned, const char* split, std::span<const Bucket> buckets, Survey& survey) {
  for (const SampleFacts& facts : scanned.facts) {
    if (!survey.metadata.Add(facts.metadata)) continue;
    ++survey.samples;
    ++survey.by_split[split];
    survey.captioned += facts.caption.empty() ? 0 : 1;
    survey.captions_cut += facts.caption_cut ? 1 : 0;
    if (facts.format.empty()) continue;
    ++survey.formats[std::string(facts.format)];
    ++survey.shorter_sides[std::min(facts.width, facts.height)];
    if (buckets.empty()) continue;
    const int nearest = NearestBucket(buckets, AspectRatioOf(facts));
    ++survey.by_bucket[nearest];
    survey.cropped_by_buckets += CroppedShare(AspectRatioOf(facts), buckets[nearest].aspect_ratio());
    survey.cropped_by_square += CroppedShare(AspectRatioOf(facts), 1);
  }
}

}  // namespace

absl::StatusOr<Survey> SurveyData(const Collection& collection, const DataConfig::Filter& filter, int threads) {
  const auto start = std::chrono::steady_clock::now();
  Survey survey = {.metadata = MetadataSurvey(filter)};
  ASSIGN_OR_RETURN(const std::vector<Bucket> buckets, BucketsOf(collection.context->config));
  survey.by_bucket.resize(buckets.size());
  absl::Mutex mutex;
  for (const std::unique_ptr<Layout>& layout : collection.layouts) {
    for (const auto& [split, name] :
         {std::pair{Split::kTrain, "train"}, {Split::kVal, "val"}, {Split::kTest, "test"}}) {
      if (const auto [begin, end] = SplitRange(split, collection.context->config.splits()); begin == end) continue;
      const std::vector<Shard> shards = layout->Shards(split);
      const int each = std::max<int>(threads / std::max<int64_t>(std::ssize(shards), 1), 1);
      RETURN_IF_ERROR(ForEachInParallel(std::ssize(shards), threads, [&](int64_t i) {
        return ScanRecords(*layout, shards[i], 32 * each, [&](const std::vector<Record>& records) -> absl::Status {
          const auto seed = split == Split::kTrain ? std::optional(shards[i].id) : std::nullopt;
          const ReadPlan& plan = layout->read_plan();
ASSIGN_OR_RETURN(const Scanned scanned, Decode(records, plan, *collection.context, seed, each));
          const absl::MutexLock lock(mutex);
          Count(scanned, name, buckets, survey);
          return absl::OkStatus();
        });
      }));
    }
  }
  survey.seconds = std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  return survey;
}

absl::Status DumpSamples(const Collection& collection, const Path& folder, int64_t count, uint64_t seed) {
  RETURN_IF_ERROR(MakeFolders(folder));
  int64_t written = 0;
  // Each source of a mix gets its part.
  for (size_t source = 0; source < collection.layouts.size(); ++source) {
    const Layout& layout = *collection.layouts[source];
    const int64_t end = count * static_cast<int64_t>(source + 1) / std::ssize(collection.layouts);
    for (const Shard& shard : layout.Shards(Split::kAll)) {
      if (written >= end) break;
      const absl::Status status =
          ScanRecords(layout, shard, end - written, [&](const std::vector<Record>& records) -> absl::Status {
            const ReadPlan& plan = layout.read_plan();
ASSIGN_OR_RETURN(const auto parts, DecodeToDump(records, plan, *collection.context, Hash(seed, written)));
            for (const Scanned& scanned : parts) {
              for (int64_t row = 0; row < std::ssize(scanned.facts) && written < end; ++row, ++written)
                RETURN_IF_ERROR(WriteSample(scanned, row, folder / absl::StrCat(written)));
            }
            return written < end ? absl::OkStatus() : absl::CancelledError();
          });
      if (!absl::IsCancelled(status)) RETURN_IF_ERROR(status);
    }
  }
  return absl::OkStatus();
}

}  // namespace dalle2
