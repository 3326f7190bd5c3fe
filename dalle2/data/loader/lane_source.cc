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
#include "dalle2/data/sample.h"

namespace dalle2 {
namespace {

constexpr absl::Duration kPollInterval = absl::Milliseconds(100);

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
        readers_(std::max(reading_.threads, 4), -1, UseOneComputeThread),
        decoders_(reading_.threads, -1, UseOneComputeThread) {
    for (const LanePlan& plan : plans_) {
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
      ASSIGN_OR_RETURN(const SkipCount skips, slot.get());
      pending->batch.skips.Add(skips);
    }
    return std::move(pending->batch);
  }

 private:
  struct Pending {
    Batch batch;
    std::vector<std::future<absl::StatusOr<SkipCount>>> slots;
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

  const LanePlan& PlanOf(int64_t ordinal) const {
    double total = 0;
    for (const LanePlan& plan : plans_) total += plan.weight;
    double place = total * UnitInterval(Hash(Hash(plans_[0].seed, "mix"), ordinal));
    for (const LanePlan& plan : plans_) {
      place -= plan.weight;
      if (place < 0) return plan;
    }
    return plans_.back();
  }

  absl::StatusOr<Pending> PickBatch(int64_t number) {
    Pending pending = {.batch = {.tensors = EmptyBatch(std::ssize(slots_), read_plan_, context_.config)}};
    if (!reading_.training && read_plan_.reads_captions())
      pending.batch.tensors[keys::kCaption] = at::zeros({std::ssize(slots_), kCaptionBytes}, at::kChar);
    const auto tensors = std::make_shared<const TensorMap>(pending.batch.tensors);
    for (int64_t slot = 0; slot < reading_.global_batch; ++slot) {
      const int64_t ordinal = reading_.sample_offset + number * reading_.global_batch + slot;
      const LanePlan& plan = PlanOf(ordinal);
      const int lane_index = LaneOfSlot(slot, number - plan.first_batch, reading_.global_batch, plan.lanes);
      const auto lane = lanes_.find(plan.source * kMostLanes + lane_index);
      if (lane == lanes_.end()) continue;
      // A lane that also feeds a neighbour moves on for its slots too, but only our own are decoded.
      ASSIGN_OR_RETURN(const Lane::Pick pick, lane->second.Take());
      if (!std::ranges::binary_search(slots_, slot)) continue;
      const int64_t row = std::ssize(pending.slots);
      const auto task =
          std::make_shared<std::packaged_task<absl::StatusOr<SkipCount>()>>([this, pick, ordinal, tensors, row] {
            try {
              return Fill(pick, ordinal, *tensors, row);
            } catch (const std::exception& error) {
              return absl::StatusOr<SkipCount>(FromException(error));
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

  // An image that fails to decode gives its slot to a sample from the far side of its window. Closing the gap instead
  // would move all later samples, and each rank would have to decode the other ranks' images to know its own.
  // Returns what was read and skipped for this slot.
  absl::StatusOr<SkipCount> Fill(const Lane::Pick& pick, int64_t ordinal, const TensorMap& tensors, int64_t row) const {
    const std::vector<Record>& records = pick.window->records;
    const auto seed = reading_.training ? std::optional(Hash(Hash(plans_[0].seed, "augment"), ordinal)) : std::nullopt;
    const SkipCounter counter;
    for (size_t attempt = 0; attempt <= 2 * records.size(); ++attempt) {
      const size_t index = attempt == 0 ? pick.index : (pick.index + records.size() / 2 + attempt - 1) % records.size();
      // Damage may lie outside the centre that was tried when the window was read, so the last round takes the centre.
      const std::optional<uint64_t> augment = attempt <= records.size() ? seed : std::nullopt;
      ASSIGN_OR_RETURN(const auto facts, FillRow(records[index], read_plan_, context_, augment, tensors, row));
      if (!facts) continue;
      SkipCount skips = pick.skips;
      skips.Add(counter.count());
      return skips;
    }
    return BadInput("files of data.url went away while they were read. Skipped: ", context_.skipped.Summary());
  }

  const std::vector<LanePlan> plans_;
  const DataContext& context_;
  const ReadPlan& read_plan_;
  const Reading reading_;
  const std::vector<int64_t> slots_;  // That this rank reads.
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
