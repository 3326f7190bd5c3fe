#include "dalle2/data/loader/lane.h"

#include <numeric>

#include "dalle2/base/hash.h"
#include "dalle2/base/status.h"
#include "dalle2/data/sample.h"
#include "dalle2/data/shuffle.h"

namespace dalle2 {

int LaneOfSlot(int64_t slot, int64_t batch, int64_t global_batch, int lanes) {
  return static_cast<int>((slot * lanes + batch % lanes) / global_batch);
}

Lane::Lane(const LanePlan& plan, const DataCursor::Lane& start, Executor executor)
    : plan_(plan),
      index_(start.index() % kMostLanes),
      executor_(std::move(executor)),
      cursor_(start),
      shard_(start.shard()),
      sample_(start.sample()) {
  ReadAhead();
}

void Lane::ReadAhead() {
  const auto task = std::make_shared<std::packaged_task<WindowResult()>>([this] { return ReadWindow(); });
  next_ = task->get_future();
  executor_([task] { (*task)(); });
}

absl::StatusOr<Lane::Pick> Lane::Take() {
  SkipCount skips;
  while (window_ == nullptr || cursor_.taken() == std::ssize(window_->records)) {
    if (window_ != nullptr) cursor_.set_taken(0);
    ASSIGN_OR_RETURN(window_, next_.get());
    ReadAhead();
    skips.Add(window_->skips);
    cursor_.set_shard(window_->shard);
    cursor_.set_sample(window_->sample);
    if (cursor_.taken() > std::ssize(window_->records)) {
      return BadInput(ShardAt(window_->shard).name, " has fewer samples than when the checkpoint was saved. ",
                      "Restore the data, or start a new run in another --output_dir.");
    }
  }
  cursor_.set_taken(cursor_.taken() + 1);
  return Pick{window_, static_cast<size_t>(cursor_.taken() - 1), skips};
}

int64_t Lane::Epoch(int64_t shard) const { return (shard * plan_.lanes + index_) / std::ssize(plan_.shards); }

const Shard& Lane::ShardAt(int64_t shard) const {
  const size_t count = plan_.shards.size();
  const size_t place = shard * plan_.lanes + index_;
  if (plan_.resample) return plan_.shards[Hash(Hash(plan_.seed, "resample"), place) % count];
  // Unshuffled epochs still turn by one shard, so that no lane is left with the short shards for good.
  if (!plan_.shuffle) return plan_.shards[(place + (plan_.lanes > 1 ? Epoch(shard) : 0)) % count];
  std::vector<size_t> order(count);
  std::iota(order.begin(), order.end(), 0);
  Shuffle(order, Hash(Hash(plan_.seed, "shards"), Epoch(shard)));
  return plan_.shards[order[place % count]];
}

absl::StatusOr<bool> Lane::IsUsable(const Record& record) const {
  const ReadPlan& read_plan = plan_.layout->read_plan();
  ASSIGN_OR_RETURN(const auto facts, FillRow(record, read_plan, *plan_.context, std::nullopt,
                                             EmptyBatch(1, read_plan, plan_.context->config), 0));
  return facts.has_value();
}

Lane::WindowResult Lane::ReadWindow() {
  const SkipCounter counter;
  Window window = {.shard = shard_, .sample = sample_};
  for (int64_t bytes = 0; std::ssize(window.records) < plan_.window_samples && bytes < plan_.window_bytes;) {
    if (reader_ == nullptr) {
      const auto order = plan_.shuffle ? std::optional(Hash(Hash(plan_.seed, "samples"), Epoch(shard_))) : std::nullopt;
      ASSIGN_OR_RETURN(reader_, plan_.layout->Open(ShardAt(shard_), sample_, order));
    }
    ASSIGN_OR_RETURN(std::optional<Record> record, reader_->Next());
    sample_ = reader_->position();
    if (!record) {
      reader_ = nullptr;
      sample_ = 0;
      ++shard_;
      // A window that spanned epochs could put a sample into one batch twice.
      if (!window.records.empty() && Epoch(shard_) != Epoch(shard_ - 1)) break;
      // Data of which nothing is usable fails here, before all of it has been read in vain.
      if (window.records.empty() && shard_ - window.shard > 1) {
        SkipCount skips = skips_;
        skips.Add(counter.count());
        RETURN_IF_ERROR(plan_.context->skipped.CheckShare(skips, plan_.context->config.max_skipped_share()));
      }
      // After this many, each shard has been tried, but for odds of e^-30.
      if (window.records.empty() && shard_ - window.shard > 30 * std::ssize(plan_.shards)) {
        return BadInput("data.url has no usable sample. Skipped: ", plan_.context->skipped.Summary());
      }
      continue;
    }
    if (window.records.empty()) {
      ASSIGN_OR_RETURN(const bool usable, IsUsable(*record));
      if (!usable) continue;
    }
    bytes += record->bytes();
    window.records.push_back(*std::move(record));
  }
  window.skips = counter.count();
  skips_.Add(window.skips);
  if (plan_.shuffle) Shuffle(window.records, Hash(Hash(Hash(plan_.seed, index_), window.shard), window.sample));
  return std::make_shared<const Window>(std::move(window));
}

}  // namespace dalle2
