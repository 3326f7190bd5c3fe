#include "dalle2/data/loader/dataset.h"

#include <bit>

#include "dalle2/base/hash.h"
#include "dalle2/base/status.h"
#include "dalle2/data/loader/lane_source.h"

namespace dalle2 {
namespace {

constexpr int64_t kWindowBytes = 1 << 30;
constexpr int64_t kBytesToCount = 1 << 30;

class LaneDataset : public Dataset {
 public:
  LaneDataset(Collection collection, uint64_t seed)
      : collection_(std::move(collection)), config_(collection_.context->config), seed_(seed) {}

  absl::Status Check() const override {
    RETURN_IF_ERROR(collection_.Check());
    for (size_t i = 0; i < collection_.layouts.size(); ++i) {
      ASSIGN_OR_RETURN(const Count count, CountIn(*collection_.layouts[i], Split::kTrain, 1));
      if (count.samples > 0) continue;
      const std::string skipped = SkippedSummary();
      return BadInput(
          "data.url, ", WithoutCredentials(SourcesOf(config_)[i].url()), ", has no usable training sample. ",
          skipped.empty() ? "Add data, or raise data.splits.train." : absl::StrCat("Skipped: ", skipped, "."));
    }
    return absl::OkStatus();
  }

  absl::StatusOr<Count> CountSamples(Split split, int64_t limit) const override {
    Count total = {0, false};
    for (const std::unique_ptr<Layout>& layout : collection_.layouts) {
      if (total.samples >= limit) break;
      ASSIGN_OR_RETURN(const Count count, CountIn(*layout, split, limit - total.samples));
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
        ASSIGN_OR_RETURN(const Count count, CountIn(*collection_.layouts[source], reading.split, 1));
        if (count.samples == 0) continue;
      }
      ASSIGN_OR_RETURN(plans.emplace_back(), PlanFor(source, reading));
      for (const Shard& shard : plans.back().shards) fingerprint = Hash(fingerprint, shard.id);
      shards += std::ssize(plans.back().shards);
    }
    if (plans.empty()) return BadInput("no source has a sample in that split.");
    if (reading.cursor.has_fingerprint() && reading.cursor.fingerprint() != fingerprint) {
      return BadInput("data.url has other training shards (", shards, ") than when the checkpoint was saved (",
                      reading.cursor.shards(),
                      "), or other images. Point it at the same data, or start a new run in another --output_dir "
                      "with train.init_from.");
    }
    Reading start = reading;
    start.cursor.set_fingerprint(fingerprint);
    start.cursor.set_shards(shards);
    return StartLaneSource(std::move(plans), std::move(start));
  }

  std::string SkippedSummary() const override { return collection_.context->skipped.Summary(); }

 private:
  absl::StatusOr<Count> CountIn(const Layout& layout, Split split, int64_t limit) const {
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
      for (;;) {
        ASSIGN_OR_RETURN(const std::optional<Record> record, reader->Next());
        if (!record) break;
        bytes += std::max<int64_t>(record->bytes(), 16 << 10);
        if (++samples >= limit) return Count{limit, false};
      }
    }
    return Count{samples, false};
  }

  absl::StatusOr<LanePlan> PlanFor(int source, const Reading& reading) const {
    const Layout& layout = *collection_.layouts[source];
    LanePlan plan = {.layout = &layout,
                     .context = collection_.context.get(),
                     .shards = layout.Shards(reading.split),
                     .source = source,
                     .weight = collection_.weights[source],
                     .seed = Hash(reading.training ? seed_ : 0, "data") + source,
                     .shuffle = config_.shuffle() || !reading.training,
                     .resample = config_.resample() && reading.training};
    const auto shards = std::ssize(plan.shards);
    if (shards == 0) return BadInput(layout.Describe(), " has no sample in that split. Change data.splits.");
    if (reading.training && config_.lanes() > shards)
      return BadInput("data.lanes is ", config_.lanes(), ", and there are ", shards, " training shards. Lower it.");
    const auto usual = std::clamp<int64_t>(std::bit_ceil<uint64_t>(reading.global_batch / 8), 32, 256);
    plan.lanes =
        reading.exactly > 0 ? 1 : static_cast<int>(std::min(config_.has_lanes() ? config_.lanes() : usual, shards));
    // Two windows of each lane are in memory: the one in use and the next.
    plan.window_bytes = std::max<int64_t>(kWindowBytes / 2 / plan.lanes / std::ssize(collection_.layouts), 1);
    plan.window_samples = std::max(config_.shuffle_samples() / plan.lanes, 1);
    if (reading.exactly > 0)
      plan.window_samples = std::min(plan.window_samples, std::max<int64_t>(reading.exactly, 256));
    return plan;
  }

  const Collection collection_;
  const DataConfig& config_;
  const uint64_t seed_;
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
