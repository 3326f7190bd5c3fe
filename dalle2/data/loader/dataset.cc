#include "dalle2/data/loader/dataset.h"

#include <bit>
#include <numeric>

#include "absl/strings/str_format.h"
#include "dalle2/base/hash.h"
#include "dalle2/base/status.h"
#include "dalle2/data/identity.h"
#include "dalle2/data/loader/bucket_order.h"
#include "dalle2/data/loader/census.h"
#include "dalle2/data/loader/lane_source.h"

namespace dalle2 {
namespace {

constexpr int64_t kWindowBytes = 1 << 30;
constexpr int64_t kBytesToCount = 1 << 30;
constexpr int64_t kBytesOfDroppedSample = 8 << 10;  // A guess.
// With fewer samples in an epoch, a lane's aspect ratios would be far from the shares of the buckets.
constexpr int64_t kFewestSamplesOfBucketLane = 512;

uint64_t HashShards(uint64_t before, const std::vector<Shard>& shards) {
  for (const Shard& shard : shards) before = Hash(before, shard.id);
  return before;
}

// Lanes that read uncounted tars can keep their places when the contents of those tars change.
bool OrderSurvives(const Layout& layout, const DataIdentity::Source& before, const DataIdentity::Source& now) {
  return !layout.can_seek() && before.shard_samples().empty() && now.shard_samples().empty() &&
         std::ranges::equal(before.parts(), now.parts(), {}, &DataPart::id, &DataPart::id);
}

class LaneDataset : public Dataset {
 public:
  LaneDataset(Collection collection, uint64_t seed)
      : collection_(std::move(collection)), config_(collection_.context->config), seed_(seed) {}

  absl::Status CheckFiles() const override { return collection_.Check(); }

  absl::Status Check() const override {
    RETURN_IF_ERROR(CheckFiles());
    for (size_t i = 0; i < collection_.layouts.size(); ++i) {
      ASSIGN_OR_RETURN(const Count count, CountIn(static_cast<int>(i), Split::kTrain, 1));
      if (count.samples > 0) continue;
      const std::string skipped = SkippedSummary();
      if (!collection_.context->filter.empty()) {
        return BadInput("no usable training sample of ", WithoutCredentials(SourcesOf(config_)[i].url()),
                        count.estimated ? " in the shards that were tried" : "",
                        " passes data.filter. `dalle2 inspect` says what each of its tests drops.",
                        skipped.empty() ? "" : absl::StrCat(" Skipped: ", skipped, "."));
      }
      return BadInput(
          "data.url, ", WithoutCredentials(SourcesOf(config_)[i].url()), ", has no usable training sample. ",
          skipped.empty() ? "Add data, or raise data.splits.train." : absl::StrCat("Skipped: ", skipped, "."));
    }
    return absl::OkStatus();
  }

  absl::StatusOr<std::vector<std::string>> Identify(DataIdentity& identity) const override {
    std::vector<std::string> changes;
    for (int i = 0; i < std::ssize(collection_.layouts); ++i) {
      if (i == identity.sources_size()) identity.add_sources();
      ASSIGN_OR_RETURN(const std::vector<std::string> found, IdentifySource(i, *identity.mutable_sources(i)));
      for (const std::string& change : found)
        changes.push_back(config_.sources().empty() ? change : absl::StrCat("data.sources[", i, "]: ", change));
    }
    return changes;
  }

  bool HasShardsOf(const DataCursor& cursor) const override {
    uint64_t fingerprint = 0;
    for (const std::unique_ptr<Layout>& layout : collection_.layouts)
      fingerprint = HashShards(fingerprint, layout->Shards(Split::kTrain));
    return !cursor.has_fingerprint() || cursor.fingerprint() == fingerprint;
  }

  std::optional<DataConfig::SplitRule> SplitRuleOf(const DataCursor& cursor) const override {
    const auto has_rule = [](const std::unique_ptr<Layout>& layout) { return layout->SplitRule().ByteSizeLong() > 0; };
    if (std::ranges::none_of(collection_.layouts, has_rule)) return DataConfig::SplitRule();
    if (collection_.layouts.size() > 1 || collection_.layouts[0]->can_seek()) return std::nullopt;
    for (const bool whole_files : {false, true}) {
      DataConfig::SplitRule rule;
      rule.add_whole_files(whole_files);
      const FileSplits splits({}, config_.splits(), rule);
      std::vector<Shard> shards = collection_.layouts[0]->Shards(Split::kAll);
      std::erase_if(shards,
                    [&](const Shard& shard) { return whole_files && splits.Of(shard.split_id, "") != Split::kTrain; });
      shards.resize(std::min<size_t>(shards.size(), cursor.shards()));
      if (HashShards(0, shards) == cursor.fingerprint()) return rule;
    }
    return std::nullopt;
  }

  void UseIdentity(const DataIdentity& identity) override { identity_ = identity; }

  std::vector<std::string> DescribeOrder(int64_t global_batch, const std::vector<int64_t>& slots) const override {
    std::vector<std::string> notes;
    if (config_.has_buckets()) notes.push_back(DescribeBuckets(global_batch));
    for (int source = 0; source < std::ssize(collection_.layouts); ++source) {
      const absl::StatusOr<LanePlan> plan = PlanFor(source, {.global_batch = global_batch});
      if (!plan.ok() || plan->layout->can_seek()) continue;
      const int64_t lanes = std::ssize(LanesOfSlots(slots, global_batch, plan->lanes));
      if (const int64_t times = lanes * global_batch / plan->lanes / std::ssize(slots); times > 2) {
        notes.push_back(absl::StrCat("Rank 0 reads ", times,
                                     " times as many samples as it uses, since the ranks share ", plan->lanes,
                                     " lanes. With more shards and data.lanes, a new run would read less."));
      }
      if (!plan->counted && !plan->resample) notes.push_back(DescribeUncounted(*plan));
    }
    return notes;
  }

  absl::StatusOr<Count> CountSamples(Split split, int64_t limit) const override {
    Count total = {0, false};
    for (int source = 0; source < std::ssize(collection_.layouts) && total.samples < limit; ++source) {
      ASSIGN_OR_RETURN(const Count count, CountIn(source, split, limit - total.samples));
      total = {total.samples + count.samples, total.estimated || count.estimated};
    }
    return total;
  }

  absl::StatusOr<std::unique_ptr<Source>> Open(const Reading& reading) const override {
    std::vector<LanePlan> plans;
    uint64_t fingerprint = 0;
    int64_t shards = 0;
    for (int source = 0; source < std::ssize(collection_.layouts); ++source) {
      if (collection_.layouts.size() > 1 && reading.split != Split::kTrain) {
        ASSIGN_OR_RETURN(const Count count, CountIn(source, reading.split, 1));
        if (count.samples == 0) continue;
      }
      ASSIGN_OR_RETURN(plans.emplace_back(), PlanFor(source, reading));
      fingerprint = HashShards(fingerprint, plans.back().shards);
      shards += std::ssize(plans.back().shards);
    }
    if (plans.empty()) return BadInput("no source has a sample in that split.");
    if (reading.cursor.has_fingerprint() && reading.cursor.fingerprint() != fingerprint) {
      const std::string what =
          shards == reading.cursor.shards()
              ? "other training shards or images than when the checkpoint was saved"
              : absl::StrCat("other training shards (", shards, ") than when the checkpoint was saved (",
                             reading.cursor.shards(), ")");
      return BadInput("data.url has ", what, ". Restore the data, or add --amend to go on with it.");
    }
    Reading start = reading;
    start.cursor.set_fingerprint(fingerprint);
    start.cursor.set_shards(shards);
    return StartLaneSource(std::move(plans), std::move(start));
  }

  absl::Status CheckSkipped(const SkipCount& count) const override {
    return collection_.context->skipped.CheckShare(count, config_.max_skipped_share());
  }

  std::string SkippedSummary() const override { return collection_.context->skipped.Summary(); }

 private:
  absl::StatusOr<std::vector<std::string>> IdentifySource(int index, DataIdentity::Source& source) const {
    const Layout& layout = *collection_.layouts[index];
    const std::string location = LocationOf(SourcesOf(config_)[index]);
    std::vector<std::string> changes;
    if (source.has_location()) {
      ASSIGN_OR_RETURN(changes, ChangesSinceCensus(layout, location, *collection_.context, source));
    }
    if (!source.has_location() || !changes.empty()) {
      ASSIGN_OR_RETURN(DataIdentity::Source census, TakeCensus(layout, location, *collection_.context));
      if (source.has_order_batch() && (changes.empty() || OrderSurvives(layout, source, census))) {
        census.set_order_step(source.order_step());
        census.set_order_batch(source.order_batch());
        if (source.edited() || !changes.empty()) census.set_edited(true);
      }
      source = std::move(census);
    }
    *source.mutable_split_rule() = layout.SplitRule();
    return changes;
  }

  // The samples of each training shard of a source of tars. None if they were not counted.
  std::span<const int64_t> CountedSamples(int source) const {
    if (source >= identity_.sources_size()) return {};
    const auto& counts = identity_.sources(source).shard_samples();
    return {counts.data(), static_cast<size_t>(counts.size())};
  }

  std::string DescribeBuckets(int64_t global_batch) const {
    BucketSchedule schedule(seed_);
    std::vector<Bucket> buckets;
    for (int source = 0; source < std::ssize(collection_.layouts); ++source) {
      const absl::StatusOr<LanePlan> plan = PlanFor(source, {.global_batch = global_batch});
      if (!plan.ok()) continue;
      schedule.AddSource(plan->weight, plan->bucket_samples);
      buckets = plan->buckets;
    }
    std::string text = "The buckets' shares of the steps:";
    for (int i = 0; i < std::ssize(buckets); ++i)
      absl::StrAppendFormat(&text, "%s %s %.1f%%", i == 0 ? "" : ",", buckets[i].name(), 100 * schedule.ShareOf(i));
    return text + ".";
  }

  std::string DescribeUncounted(const LanePlan& plan) const {
    std::vector<int64_t> sizes;
    sizes.reserve(plan.shards.size());
    for (const Shard& shard : plan.shards)
      sizes.push_back(plan.layout->Stamp(shard, false).value_or(DataPart()).bytes());
    const bool has_sizes = std::ranges::count(sizes, 0) < std::ssize(sizes);
    if (!has_sizes) std::ranges::fill(sizes, 1);
    return absl::StrFormat(
        "The shards are not counted, since %s. %s, an epoch leaves out about %.1f%% of the samples, and has as many "
        "twice.",
        config_.order_version() == 1 ? "data.order_version is 1" : "they exceed data.max_counted_gib",
        has_sizes ? "Going by their sizes" : "If they are of one size", 100 * ShareMissedInAnEpoch(plan, sizes));
  }

  absl::StatusOr<Count> CountIn(int source, Split split, int64_t limit) const {
    const Layout& layout = *collection_.layouts[source];
    if (const std::span<const int64_t> counts = CountedSamples(source); split == Split::kTrain && !counts.empty())
      return Count{std::min(std::accumulate(counts.begin(), counts.end(), int64_t{0}), limit), false};
    if (const auto [begin, end] = SplitRange(split, config_.splits()); begin == end) return Count{0, false};
    if (const std::optional<int64_t> size = layout.Size(split)) return Count{std::min(*size, limit), false};
    std::vector<Shard> shards = layout.Shards(split);
    std::ranges::sort(shards, {}, &Shard::id);  // As good as at random.
    // A command does not say how long a shard is. So that the count does not depend on the place, no size is used for
    // it.
    int64_t samples = 0;
    int64_t bytes = 0;
    for (int64_t done = 0; done < std::ssize(shards); ++done) {
      if (bytes >= kBytesToCount || (samples == 0 && done >= 32))
        return Count{std::min(limit, samples * std::ssize(shards) / done), true};
      ASSIGN_OR_RETURN(const std::unique_ptr<ShardReader> reader, layout.Open(shards[done], 0, std::nullopt));
      const int64_t samples_before = samples;
      for (;;) {
        ASSIGN_OR_RETURN(const std::optional<Record> record, reader->Next());
        if (!record) break;
        bytes += std::max<int64_t>(record->bytes(), config_.order_version() == 1 ? 16 << 10 : 2 << 10);
        if (++samples >= limit) return Count{limit, false};
      }
      // What a filter drops is read too, so a strict one must not make the count read far more.
      if (!collection_.context->filter.empty() && samples > 0)
        bytes += (reader->position() - (samples - samples_before)) * kBytesOfDroppedSample;
    }
    return Count{samples, false};
  }

  // The plan has its lanes, and no windows yet.
  absl::Status AddBuckets(const Reading& reading, LanePlan& plan) const {
    ASSIGN_OR_RETURN(plan.buckets, BucketsOf(config_));
    const bool stores_latents = plan.layout->read_plan().stores_latents;
    if (stores_latents && reading.split != Split::kTrain) {
      // The split may have no latent at all of one of training's buckets.
      const int64_t images = std::clamp<int64_t>(reading.samples, 1, 1024);
      ASSIGN_OR_RETURN(plan.bucket_samples, CountBuckets(*plan.layout, plan.buckets, reading.split, images));
    } else if (plan.source < identity_.sources_size()) {
      const auto& counts = identity_.sources(plan.source).bucket_samples();
      plan.bucket_samples.assign(counts.begin(), counts.end());
    }
    if (plan.bucket_samples.size() != plan.buckets.size()) {
      ASSIGN_OR_RETURN(plan.bucket_samples, CountBuckets(*plan.layout, plan.buckets));
    }
    if (reading.training) plan.max_extra_crop = config_.buckets().max_extra_crop();
    if (stores_latents) plan.max_extra_crop = 0;
    if (!config_.has_lanes() && (plan.layout->can_seek() || !CountedSamples(plan.source).empty())) {
      ASSIGN_OR_RETURN(const Count count, CountIn(plan.source, Split::kTrain, INT64_MAX));
      plan.lanes = static_cast<int>(std::clamp<int64_t>(count.samples / kFewestSamplesOfBucketLane, 1, plan.lanes));
    }
    const double share = plan.weight / std::reduce(collection_.weights.begin(), collection_.weights.end());
    const double samples_of_step = share * static_cast<double>(plan.global_batch) / plan.lanes;
    plan.fewest_window_samples = std::llround(std::ceil(config_.buckets().window_steps() * samples_of_step));
    return absl::OkStatus();
  }

  absl::StatusOr<LanePlan> PlanFor(int source, const Reading& reading) const {
    const Layout& layout = *collection_.layouts[source];
    LanePlan plan = {.layout = &layout,
                     .context = collection_.context.get(),
                     .shards = layout.Shards(reading.split),
                     .source = source,
                     .weight = collection_.weights[source],
                     .seed = Hash(reading.training ? seed_ : 0, "data") + source,
                     .global_batch = reading.global_batch,
                     .shuffle = config_.shuffle() || !reading.training,
                     .resample = config_.resample() && reading.training,
                     .reads_ahead = reading.samples == 0,
                     .amended = reading.amended};
    if (reading.training && source < identity_.sources_size()) {
      const DataIdentity::Source& order = identity_.sources(source);
      if (order.has_order_batch()) plan.global_batch = order.order_batch();
      if (order.order_step() > 0) plan.seed = Hash(plan.seed, order.order_step());
      plan.first_batch = order.order_step();
      plan.amended = plan.amended || order.edited();
    }
    const auto shards = std::ssize(plan.shards);
    if (shards == 0) return BadInput(layout.Describe(), " has no sample in that split. Change data.splits.");
    if (reading.training && config_.lanes() > shards)
      return BadInput("data.lanes is ", config_.lanes(), ", and there are ", shards, " training shards. Lower it.");
    const bool is_version_1 = config_.order_version() == 1;
    const int64_t usual = is_version_1 || !reading.training
                              ? std::clamp<int64_t>(std::bit_ceil<uint64_t>(plan.global_batch / 8), 32, 256)
                              : UsualLanes(plan.global_batch);
    plan.lanes =
        reading.exactly > 0 ? 1 : static_cast<int>(std::min(config_.has_lanes() ? config_.lanes() : usual, shards));
    if (config_.has_buckets() && (reading.training || reading.in_buckets)) RETURN_IF_ERROR(AddBuckets(reading, plan));
    // Two windows of each lane are in memory: the one in use and the next.
    plan.window_bytes = std::max<int64_t>(kWindowBytes / 2 / plan.lanes / std::ssize(collection_.layouts), 1);
    plan.window_samples = std::max<int64_t>({config_.shuffle_samples() / plan.lanes, plan.fewest_window_samples, 1});
    if (reading.exactly > 0)
      plan.window_samples = std::min(plan.window_samples, std::max<int64_t>(reading.exactly, 256));
    if (is_version_1) return plan;
    if (reading.samples > 0 && reading.exactly == 0) {
      // No lane gives more than this, so one window each is enough.
      const int64_t batches = (reading.samples + reading.global_batch - 1) / reading.global_batch;
      const int64_t most = std::min(batches * ((reading.global_batch + plan.lanes - 1) / plan.lanes),
                                    (batches + plan.lanes - 1) / plan.lanes * reading.global_batch);
      plan.window_samples = std::min(plan.window_samples, most);
    }
    if (reading.training && reading.split == Split::kTrain && reading.exactly == 0 && !plan.resample) {
      const std::span<const int64_t> counts = CountedSamples(source);
      plan.counted = layout.can_seek() || (counts.size() == plan.shards.size() && std::ranges::max(counts) > 0);
      for (size_t i = 0; plan.counted && i < counts.size(); ++i) plan.shards[i].samples = counts[i];
    }
    return plan;
  }

  const Collection collection_;
  const DataConfig& config_;
  const uint64_t seed_;
  DataIdentity identity_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Dataset>> MakeDataset(Collection collection, uint64_t seed) {
  for (size_t i = 1; i < collection.layouts.size(); ++i) {
    if (collection.layouts[i]->read_plan() == collection.layouts[0]->read_plan()) continue;
    return BadInput("data.sources[", i,
                    "] and data.sources[0] do not store the same kinds of embedding. Store them for both with `dalle2 "
                    "embed`, or for neither.");
  }
  return std::make_unique<LaneDataset>(std::move(collection), seed);
}

}  // namespace dalle2
