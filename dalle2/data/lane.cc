#include "dalle2/data/lane.h"

#include <numeric>

#include "dalle2/base/hash.h"
#include "dalle2/base/status.h"
#include "dalle2/io/image.h"

namespace dalle2 {
namespace {

// Fisher-Yates. std::shuffle differs between standard libraries.
template <typename T>
void Shuffle(std::vector<T>& items, uint64_t seed) {
  for (size_t i = items.size(); i > 1; --i) std::swap(items[i - 1], items[Hash(seed, i) % i]);
}

}  // namespace

int LaneOfSlot(int64_t slot, int64_t batch, int64_t global_batch, int lanes) {
  return static_cast<int>((slot * lanes + batch % lanes) / global_batch);
}

Lane::Lane(const LanePlan& plan, const DataCursor::Lane& start, Executor executor)
    : plan_(plan),
      index_(start.index()),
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
  while (window_ == nullptr || cursor_.taken() == std::ssize(window_->records)) {
    if (window_ != nullptr) cursor_.set_taken(0);
    ASSIGN_OR_RETURN(window_, next_.get());
    ReadAhead();
    cursor_.set_shard(window_->shard);
    cursor_.set_sample(window_->sample);
    if (cursor_.taken() > std::ssize(window_->records)) {
      return BadInput(ShardAt(window_->shard).tar.string(), " has fewer samples than when the checkpoint was saved. ",
                      "Restore the data, or start a new run in another --output_dir.");
    }
  }
  cursor_.set_taken(cursor_.taken() + 1);
  return Pick{window_, static_cast<size_t>(cursor_.taken() - 1)};
}

int64_t Lane::Epoch(int64_t shard) const { return (shard * plan_.lanes + index_) / std::ssize(plan_.shards); }

const Shard& Lane::ShardAt(int64_t shard) const {
  const size_t count = plan_.shards.size();
  const size_t place = shard * plan_.lanes + index_;
  if (plan_.resample) return *plan_.shards[Hash(Hash(plan_.seed, "resample"), place) % count];
  // Unshuffled epochs still turn by one shard, so that no lane is left with the short shards for good.
  if (!plan_.shuffle) return *plan_.shards[(place + (plan_.lanes > 1 ? Epoch(shard) : 0)) % count];
  std::vector<const Shard*> order = plan_.shards;
  Shuffle(order, Hash(Hash(plan_.seed, "shards"), Epoch(shard)));
  return *order[place % count];
}

Lane::WindowResult Lane::ReadWindow() {
  Window window = {.shard = shard_, .sample = sample_};
  for (int64_t bytes = 0; std::ssize(window.records) < plan_.window_samples && bytes < plan_.window_bytes;) {
    if (reader_ == nullptr) {
      ASSIGN_OR_RETURN(reader_, ShardReader::Open(ShardAt(shard_), plan_.read, sample_));
    }
    ASSIGN_OR_RETURN(std::optional<Record> record, reader_->Next());
    sample_ = reader_->position();
    if (!record) {
      reader_ = nullptr;
      sample_ = 0;
      ++shard_;
      // A window that spanned epochs could put a sample into one batch twice.
      if (!window.records.empty() && Epoch(shard_) != Epoch(shard_ - 1)) break;
      // After this many, each shard has been tried, but for odds of e^-30.
      if (window.records.empty() && shard_ - window.shard > 30 * std::ssize(plan_.shards)) {
        return BadInput("data.url has no usable sample. Skipped: ", plan_.read.skipped->Summary());
      }
      continue;
    }
    if (window.records.empty()) {
      if (const absl::Status decoded = DecodeImage(record->picture).status(); !decoded.ok()) {
        plan_.read.skipped->Note("unreadable pictures", absl::StrCat(record->name, ": ", decoded.message()));
        continue;
      }
    }
    bytes += record->bytes();
    window.records.push_back(*std::move(record));
  }
  if (plan_.shuffle) Shuffle(window.records, Hash(Hash(Hash(plan_.seed, index_), window.shard), window.sample));
  return std::make_shared<const Window>(std::move(window));
}

}  // namespace dalle2
