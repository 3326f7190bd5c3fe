#include "dalle2/data/loader/lane_source.h"

#include <deque>
#include <numeric>
#include <ranges>
#include <thread>

#include "absl/synchronization/mutex.h"
#include "c10/core/thread_pool.h"
#include "dalle2/base/exceptions.h"
#include "dalle2/base/hash.h"
#include "dalle2/base/status.h"
#include "dalle2/data/batch.h"
#include "dalle2/data/loader/slot.h"
#include "dalle2/data/sample.h"

namespace dalle2 {
namespace {

constexpr absl::Duration kPollInterval = absl::Milliseconds(100);
// A source of almost no weight would otherwise make a lane look ahead for hours.
constexpr int64_t kMostBatchesAhead = 1 << 20;

std::vector<int64_t> SlotsOf(const Reading& reading) {
  if (!reading.slots.empty()) return reading.slots;
  std::vector<int64_t> all(reading.global_batch);
  std::iota(all.begin(), all.end(), 0);
  return all;
}

class LaneSource : public Source {
 public:
  LaneSource(std::vector<LanePlan> plans, Reading reading)
      : plans_(std::move(plans)),
        context_(*plans_[0].context),
        read_plan_(plans_[0].layout->read_plan()),
        reading_(std::move(reading)),
        slots_(SlotsOf(reading_)),
        schedule_(plans_[0].seed),
        readers_(std::max(reading_.threads, 4), -1, UseOneComputeThread),
        decoders_(reading_.threads, -1, UseOneComputeThread) {
    for (const LanePlan& plan : plans_) {
      if (has_buckets()) schedule_.AddSource(plan.weight, plan.bucket_samples);
      for (const int lane : LanesOfSlots(slots_, reading_.global_batch, plan.lanes)) {
        DataCursor::Lane start;
        start.set_index(plan.source * kMostLanes + lane);
        for (const DataCursor::Lane& saved : reading_.cursor.lanes()) {
          if (saved.index() == start.index()) start = saved;
        }
        // Older checkpoints do not have this count.
        if (!start.has_read())
          start.set_read((reading_.batches_done - plan.first_batch) * reading_.global_batch / plan.lanes);
        lanes_.try_emplace(start.index(), plan, start,
                           [this](std::function<void()> task) { readers_.run(std::move(task)); });
      }
    }
    picker_ = std::thread(&LaneSource::PickBatches, this);
  }

  ~LaneSource() override {
    {
      const absl::MutexLock lock(mutex_);
      stopping_ = true;
    }
    picker_.join();
  }

  absl::StatusOr<Batch> Next() override {
    const absl::Time start = absl::Now();
    absl::StatusOr<Pending> pending;
    {
      const auto ready = [this]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) { return !queue_.empty(); };
      const absl::MutexLock lock(mutex_);
      while (!mutex_.AwaitWithTimeout(absl::Condition(&ready), kPollInterval)) RETURN_IF_ERROR(KeepWaiting(start));
      RETURN_IF_ERROR(queue_.front().status());
      pending = std::move(queue_.front());
      queue_.pop_front();
    }
    // From the last, so that this thread wakes once.
    for (auto& slot : std::views::reverse(pending->slots)) {
      while (slot.wait_for(absl::ToChronoMilliseconds(kPollInterval)) != std::future_status::ready)
        RETURN_IF_ERROR(KeepWaiting(start));
      ASSIGN_OR_RETURN(const FilledSlot filled, slot.get());
      pending->batch.skips.Add(filled.skips);
      pending->batch.cropped += filled.cropped;
      pending->batch.repeats += filled.is_repeat ? 1 : 0;
    }
    return std::move(pending->batch);
  }

 private:
  struct Pending {
    Batch batch;
    std::vector<std::future<absl::StatusOr<FilledSlot>>> slots;
  };

  absl::Status KeepWaiting(absl::Time start) const {
    const bool gives_up = reading_.give_up && reading_.give_up(absl::ToDoubleSeconds(absl::Now() - start));
    return gives_up ? absl::CancelledError("a signal came while waiting for data.") : absl::OkStatus();
  }

  void PickBatches() {
    const auto wanted = [this]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) {
      return stopping_ || std::ssize(queue_) < context_.config.prefetch();
    };
    for (int64_t number = reading_.batches_done;
         reading_.samples == 0 || number * reading_.global_batch < reading_.samples; ++number) {
      {
        const absl::MutexLock lock(mutex_, absl::Condition(&wanted));
        if (stopping_) return;
      }
      absl::StatusOr<Pending> pending;
      try {
        pending = PickBatch(number);
      } catch (const std::exception& error) {
        pending = FromException(error);
      }
      const absl::MutexLock lock(mutex_);
      if (!queue_.emplace_back(std::move(pending)).ok()) return;
    }
  }

  bool has_buckets() const { return !plans_[0].buckets.empty(); }

  int64_t OrdinalOf(int64_t number, int64_t slot) const {
    return reading_.sample_offset + number * reading_.global_batch + slot;
  }

  const LanePlan& PlanOf(int64_t ordinal, int bucket) const {
    const double draw = UnitInterval(Hash(Hash(plans_[0].seed, "mix"), ordinal));
    if (has_buckets()) return plans_[schedule_.SourceOf(bucket, draw)];
    double total = 0;
    for (const LanePlan& plan : plans_) total += plan.weight;
    double place = total * draw;
    for (const LanePlan& plan : plans_) {
      place -= plan.weight;
      if (place < 0) return plan;
    }
    return plans_.back();
  }

  // How many of a lane's next `samples` slots each bucket has, from `first_slot` of batch `first` on.
  std::vector<int64_t> DemandOf(const LanePlan& plan, int lane, int64_t first, int64_t first_slot,
                                int64_t samples) const {
    const int64_t size = reading_.global_batch;
    std::vector<int64_t> slots(plan.buckets.size());
    for (int64_t number = first; samples > 0 && number < first + kMostBatchesAhead; ++number) {
      const int bucket = schedule_.BucketOf(number);
      // The lane's slots lie within these bounds in every batch.
      const int64_t last = ((lane + 1) * size - 1) / plan.lanes;
      for (int64_t slot = number == first ? first_slot : lane * size / plan.lanes; slot <= last && samples > 0;
           ++slot) {
        if (LaneOfSlot(slot, number - plan.first_batch, size, plan.lanes) != lane) continue;
        if (&PlanOf(OrdinalOf(number, slot), bucket) != &plan) continue;
        ++slots[bucket];
        --samples;
      }
    }
    slots[schedule_.BucketOf(first)] += samples;
    return slots;
  }

  absl::StatusOr<Pending> PickBatch(int64_t number) {
    const int bucket = has_buckets() ? schedule_.BucketOf(number) : 0;
    const Bucket size = has_buckets() ? plans_[0].buckets[bucket] : SquareOf(context_.config);
    Pending pending = {.batch = {.tensors = EmptyBatch(std::ssize(slots_), read_plan_, size)}};
    if (!reading_.training && read_plan_.reads_captions())
      pending.batch.tensors[keys::kCaption] = at::zeros({std::ssize(slots_), kCaptionBytes}, at::kChar);
    const auto tensors = std::make_shared<const TensorMap>(pending.batch.tensors);
    for (int64_t slot = 0; slot < reading_.global_batch; ++slot) {
      const int64_t ordinal = OrdinalOf(number, slot);
      const LanePlan& plan = PlanOf(ordinal, bucket);
      const int lane_index = LaneOfSlot(slot, number - plan.first_batch, reading_.global_batch, plan.lanes);
      const auto lane = lanes_.find(plan.source * kMostLanes + lane_index);
      if (lane == lanes_.end()) continue;
      // A lane that also feeds a neighbour moves on for its slots too, but only our own are decoded.
      const auto demand = [&](int64_t samples) { return DemandOf(plan, lane_index, number, slot, samples); };
      ASSIGN_OR_RETURN(const Lane::Pick pick, has_buckets() ? lane->second.TakeFor(bucket, demand) : lane->second.Take());
      if (!std::ranges::binary_search(slots_, slot)) continue;
      const int64_t row = std::ssize(pending.slots);
      const auto seed =
          reading_.training ? std::optional(Hash(Hash(plans_[0].seed, "augment"), ordinal)) : std::nullopt;
      const Slot own = {
          .plan = &plan, .pick = pick, .ordinal = ordinal, .row = row, .augment_seed = seed, .bucket = bucket};
      const auto task = std::make_shared<std::packaged_task<absl::StatusOr<FilledSlot>()>>([own, tensors] {
        try {
          return FillSlot(own, *tensors);
        } catch (const std::exception& error) {
          return absl::StatusOr<FilledSlot>(FromException(error));
        }
      });
      pending.slots.push_back(task->get_future());
      decoders_.run([task] { (*task)(); });
    }
    pending.batch.cursor.set_fingerprint(reading_.cursor.fingerprint());
    pending.batch.cursor.set_shards(reading_.cursor.shards());
    for (const auto& [index, lane] : lanes_) *pending.batch.cursor.add_lanes() = lane.cursor();
    return pending;
  }

  const std::vector<LanePlan> plans_;
  const DataContext& context_;
  const ReadPlan& read_plan_;
  const Reading reading_;
  const std::vector<int64_t> slots_;  // That this rank reads.
  BucketSchedule schedule_;
  std::map<int, Lane> lanes_;

  absl::Mutex mutex_;
  std::deque<absl::StatusOr<Pending>> queue_ ABSL_GUARDED_BY(mutex_);
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;

  // Last, so that they stop before what their tasks use is destroyed.
  c10::ThreadPool readers_;
  c10::ThreadPool decoders_;
  std::thread picker_;
};

}  // namespace

std::unique_ptr<Source> StartLaneSource(std::vector<LanePlan> plans, Reading reading) {
  return std::make_unique<LaneSource>(std::move(plans), std::move(reading));
}

}  // namespace dalle2
