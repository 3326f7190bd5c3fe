#include "dalle2/data/loader/bucket_order.h"

#include <numeric>

#include "dalle2/base/hash.h"
#include "dalle2/base/parallel.h"
#include "dalle2/base/status.h"

namespace dalle2 {
namespace {

constexpr int64_t kShardsToCount = 64;

// Each bucket that is counted must have a stored latent, since no other can stand in for one.
absl::StatusOr<bool> HasItsLatent(const Record& record) {
  if (record.load) {
    ASSIGN_OR_RETURN(const std::optional<Record> loaded, record.load());
    return loaded ? HasItsLatent(*loaded) : false;
  }
  if (!record.read_large_rows) return true;
  ASSIGN_OR_RETURN(const std::optional<LargeRows> rows, record.read_large_rows(record));
  return rows.has_value();
}

// The index at which the running sum of `weights` passes `place`. It never has a weight of 0.
int IndexAt(std::span<const double> weights, double place) {
  int last = 0;
  for (int i = 0; i < std::ssize(weights) && place >= 0; ++i) {
    if (weights[i] > 0) last = i;
    place -= weights[i];
  }
  return last;
}

// The window's indexes, bucket after bucket. Sorting them by aspect ratio crops least in all.
std::vector<size_t> SortedByAspectRatio(std::span<const double> aspect_ratios) {
  std::vector<size_t> order(aspect_ratios.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, {}, [&](size_t index) { return aspect_ratios[index]; });
  return order;
}

// The same, where each bucket takes its own samples first, and then those that other buckets have left over.
std::vector<size_t> OwnSamplesFirst(std::span<const double> aspect_ratios, std::span<const Bucket> buckets,
                                    std::span<const int64_t> slots) {
  std::vector<std::vector<size_t>> own(buckets.size());
  std::vector<size_t> left_over;
  for (size_t index = 0; index < aspect_ratios.size(); ++index) {
    const int nearest = NearestBucket(buckets, aspect_ratios[index]);
    (std::ssize(own[nearest]) < slots[nearest] ? own[nearest] : left_over).push_back(index);
  }
  std::vector<size_t> order;
  auto next = left_over.begin();
  for (size_t bucket = 0; bucket < buckets.size(); ++bucket) {
    while (std::ssize(own[bucket]) < slots[bucket]) own[bucket].push_back(*next++);
    order.insert(order.end(), own[bucket].begin(), own[bucket].end());
  }
  return order;
}

}  // namespace

absl::StatusOr<double> AspectRatioOf(const Record& record) {
  SampleMetadata size;
  if (record.read_size) {
    ASSIGN_OR_RETURN(size, record.read_size());
  } else {
    size.ReadSize(record.picture);
  }
  return size.height > 0 ? static_cast<double>(size.width) / size.height : 1.0;
}

absl::StatusOr<std::vector<double>> AspectRatiosOf(std::span<const Record> records) {
  const bool reads_files = !records.empty() && records[0].read_size;
  std::vector<double> ratios(records.size());
  RETURN_IF_ERROR(
      ForEachInParallel(std::ssize(records), reads_files ? kWaitingThreads : 1, [&](int64_t i) -> absl::Status {
        ASSIGN_OR_RETURN(ratios[i], AspectRatioOf(records[i]));
        return absl::OkStatus();
      }));
  return ratios;
}

absl::StatusOr<std::vector<int64_t>> CountBuckets(const Layout& layout, std::span<const Bucket> buckets, Split split,
                                                  int64_t images) {
  std::vector<Shard> shards = layout.Shards(split);
  std::ranges::sort(shards, {}, &Shard::id);  // As good as at random.
  shards.resize(std::min(std::ssize(shards), kShardsToCount));
  std::vector<std::vector<int>> nearest(shards.size());
  RETURN_IF_ERROR(ForEachInParallel(std::ssize(shards), kWaitingThreads, [&](int64_t i) -> absl::Status {
    ASSIGN_OR_RETURN(const std::unique_ptr<ShardReader> reader, layout.Open(shards[i], 0, std::nullopt));
    while (std::ssize(nearest[i]) * std::ssize(shards) < images) {
      ASSIGN_OR_RETURN(const std::optional<Record> record, reader->Next());
      if (!record) break;
      ASSIGN_OR_RETURN(const double ratio, AspectRatioOf(*record));
      const int bucket = NearestBucket(buckets, ratio);
      if (layout.read_plan().stores_latents && std::ranges::count(nearest[i], bucket) == 0) {
        ASSIGN_OR_RETURN(const bool has_latent, HasItsLatent(*record));
        if (!has_latent) continue;
      }
      nearest[i].push_back(bucket);
    }
    return absl::OkStatus();
  }));
  std::vector<int64_t> counts(buckets.size());
  for (const std::vector<int>& of_shard : nearest) {
    for (const int bucket : of_shard) ++counts[bucket];
  }
  // A strict filter may leave those shards empty.
  if (std::ranges::max(counts) == 0) counts[NearestBucket(buckets, 1)] = 1;
  return counts;
}

void BucketSchedule::AddSource(double weight, std::span<const int64_t> counts) {
  const double total = std::accumulate(counts.begin(), counts.end(), 0.0);
  of_bucket_.resize(counts.size());
  by_source_.resize(counts.size());
  for (size_t bucket = 0; bucket < counts.size(); ++bucket) {
    by_source_[bucket].push_back(weight * static_cast<double>(counts[bucket]) / total);
    of_bucket_[bucket] += by_source_[bucket].back();
  }
  total_weight_ += weight;
}

double BucketSchedule::ShareOf(int bucket) const { return of_bucket_[bucket] / total_weight_; }

int BucketSchedule::BucketOf(int64_t batch) const {
  // Multiples of the golden ratio cover [0, 1) far more evenly than random numbers do. This is its fraction times 2^64.
  constexpr uint64_t kGoldenRatio = 0x9e3779b97f4a7c15;
  const double place = UnitInterval(Hash(seed_, "buckets") + static_cast<uint64_t>(batch) * kGoldenRatio);
  return IndexAt(of_bucket_, place * total_weight_);
}

int BucketSchedule::SourceOf(int bucket, double draw) const {
  return IndexAt(by_source_[bucket], draw * of_bucket_[bucket]);
}

std::vector<std::vector<DealtSample>> DealWindow(std::span<const double> aspect_ratios, std::span<const Bucket> buckets,
                                                 std::span<const int64_t> slots, double max_extra_crop) {
  const auto kept = [&](size_t index, size_t bucket) {
    return 1 - CroppedShare(aspect_ratios[index], buckets[bucket].aspect_ratio());
  };
  const auto fits = [&](size_t index, size_t bucket) {
    return kept(index, bucket) >= (1 - max_extra_crop) * kept(index, NearestBucket(buckets, aspect_ratios[index]));
  };
  std::vector<size_t> order =
      max_extra_crop > 0 ? SortedByAspectRatio(aspect_ratios) : OwnSamplesFirst(aspect_ratios, buckets, slots);
  std::vector<std::vector<DealtSample>> dealt(buckets.size());
  std::vector<bool> repeated(order.size());
  auto next = order.begin();
  for (size_t bucket = 0; bucket < buckets.size(); ++bucket) {
    const std::span<size_t> run(next, slots[bucket]);
    next += slots[bucket];
    std::ranges::sort(run);
    // From the window's far end, so that a sample and its repeat are seldom in one batch.
    size_t spares = order.size();
    for (const size_t index : run) {
      DealtSample& sample = dealt[bucket].emplace_back(DealtSample{.index = index, .fits = fits(index, bucket)});
      while (!sample.fits && spares > 0) {
        --spares;
        if (repeated[spares] || !fits(spares, bucket)) continue;
        repeated[spares] = true;
        sample = {.index = spares, .is_repeat = true};
      }
    }
  }
  return dealt;
}

}  // namespace dalle2
