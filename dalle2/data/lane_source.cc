#include "dalle2/data/lane_source.h"

#include <omp.h>

#include <deque>
#include <thread>

#include "absl/synchronization/mutex.h"
#include "c10/core/thread_pool.h"
#include "dalle2/base/hash.h"
#include "dalle2/base/status.h"
#include "dalle2/data/transform.h"

namespace dalle2 {
namespace {

// Otherwise each loader thread would start a team of compute threads of its own.
void UseOneThread() {
  at::internal::lazy_init_num_threads();
  omp_set_num_threads(1);
}

class LaneSource : public Source {
 public:
  LaneSource(LanePlan plan, DataConfig config, Reading reading)
      : plan_(std::move(plan)),
        config_(std::move(config)),
        reading_(std::move(reading)),
        share_(reading_.global_batch / reading_.ranks),
        first_slot_(reading_.rank * share_),
        first_lane_(LaneOfSlot(first_slot_, 0, reading_.global_batch, plan_.lanes)),
        readers_(reading_.threads),
        decoders_(reading_.threads, -1, UseOneThread) {
    const int last_lane = LaneOfSlot(first_slot_ + share_ - 1, plan_.lanes - 1, reading_.global_batch, plan_.lanes);
    for (int index = first_lane_; index <= last_lane; ++index) {
      DataCursor::Lane start;
      start.set_index(index);
      for (const DataCursor::Lane& saved : reading_.cursor.lanes()) {
        if (saved.index() == index) start = saved;
      }
      lanes_.emplace_back(plan_, start, [this](std::function<void()> task) { readers_.run(std::move(task)); });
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
    absl::StatusOr<Pending> pending;
    {
      const auto ready = [this]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) { return !queue_.empty(); };
      const absl::MutexLock lock(mutex_, absl::Condition(&ready));
      RETURN_IF_ERROR(queue_.front().status());
      pending = std::move(queue_.front());
      queue_.pop_front();
    }
    for (std::future<void>& slot : pending->slots) slot.get();
    return std::move(pending->batch);
  }

 private:
  struct Pending {
    Batch batch;
    std::vector<std::future<void>> slots;
  };

  void PickBatches() {
    const auto wanted = [this]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) {
      return stopping_ || std::ssize(queue_) < config_.prefetch();
    };
    for (int64_t number = reading_.batches_done;; ++number) {
      {
        const absl::MutexLock lock(mutex_, absl::Condition(&wanted));
        if (stopping_) return;
      }
      absl::StatusOr<Pending> pending;
      try {
        pending = PickBatch(number);
      } catch (const std::exception& error) {
        pending = Failure("while reading data: ", error.what());
      }
      const absl::MutexLock lock(mutex_);
      if (!queue_.emplace_back(std::move(pending)).ok()) return;
    }
  }

  absl::StatusOr<Pending> PickBatch(int64_t number) {
    const SampleSpec& spec = plan_.read.spec;
    Pending pending;
    TensorMap& tensors = pending.batch.tensors;
    tensors["image"] = at::empty({share_, config_.image_size(), config_.image_size(), spec.channels}, at::kByte);
    if (spec.image_embed_dim > 0) tensors["image_embed"] = at::empty({share_, spec.image_embed_dim});
    if (spec.text_embed_dim > 0)
      tensors["text_encodings"] = at::empty({share_, plan_.read.text_tokens, spec.text_embed_dim});

    for (int64_t slot = 0; slot < reading_.global_batch; ++slot) {
      const int lane = LaneOfSlot(slot, number, reading_.global_batch, plan_.lanes) - first_lane_;
      if (lane < 0 || lane >= std::ssize(lanes_)) continue;
      // A lane that also feeds a neighbour moves on for its slots too, but only our own are decoded.
      ASSIGN_OR_RETURN(const Lane::Pick pick, lanes_[lane].Take());
      const int64_t row = slot - first_slot_;
      if (row < 0 || row >= share_) continue;
      const int64_t ordinal = number * reading_.global_batch + slot;
      const auto task = std::make_shared<std::packaged_task<void()>>(
          [this, pick, ordinal, tensors, row] { Fill(pick, ordinal, tensors, row); });
      pending.slots.push_back(task->get_future());
      decoders_.run([task] { (*task)(); });
    }
    pending.batch.cursor.set_fingerprint(reading_.cursor.fingerprint());
    pending.batch.cursor.set_shards(reading_.cursor.shards());
    for (const Lane& lane : lanes_) *pending.batch.cursor.add_lanes() = lane.cursor();
    return pending;
  }

  // A picture that fails to decode gives its slot to a sample from the far side of its window. Closing the gap instead
  // would move all later samples, and each rank would have to decode the other ranks' pictures to know its own.
  void Fill(const Lane::Pick& pick, int64_t ordinal, const TensorMap& tensors, int64_t row) const {
    const std::vector<Record>& records = pick.window->records;
    const Record* record = &records[pick.index];
    absl::StatusOr<Image> image = DecodeImage(record->picture);
    for (size_t next = pick.index + records.size() / 2; !image.ok(); ++next) {
      plan_.read.skipped->Note("unreadable pictures", absl::StrCat(record->name, ": ", image.status().message()));
      record = &records[next % records.size()];
      image = DecodeImage(record->picture);
    }
    if (plan_.read.spec.channels == 1) *image = ToGrey(*image);
    const auto seed = reading_.training ? std::optional(Hash(Hash(plan_.seed, "augment"), ordinal)) : std::nullopt;
    FitPicture(*image, config_, seed, tensors.at("image")[row].data_ptr<uint8_t>());
    const auto copy = [&](std::string_view name, const std::vector<float>& values) {
      if (const auto found = tensors.find(name); found != tensors.end()) {
        std::ranges::copy(values, found->second[row].data_ptr<float>());
      }
    };
    copy("image_embed", record->image_embed);
    copy("text_encodings", record->text_encodings);
  }

  const LanePlan plan_;
  const DataConfig config_;
  const Reading reading_;
  const int64_t share_;
  const int64_t first_slot_;
  const int first_lane_;
  std::deque<Lane> lanes_;

  absl::Mutex mutex_;
  std::deque<absl::StatusOr<Pending>> queue_ ABSL_GUARDED_BY(mutex_);
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;

  // Last, so that they stop before what their tasks use is destroyed.
  c10::ThreadPool readers_;
  c10::ThreadPool decoders_;
  std::thread picker_;
};

}  // namespace

std::unique_ptr<Source> StartLaneSource(LanePlan plan, DataConfig config, Reading reading) {
  return std::make_unique<LaneSource>(std::move(plan), std::move(config), std::move(reading));
}

}  // namespace dalle2
