#include "dalle2/data/loader/lane.h"

#include <numeric>

#include "dalle2/base/hash.h"
#include "dalle2/base/status.h"
#include "dalle2/data/sample.h"
#include "dalle2/data/shuffle.h"

namespace dalle2 {
namespace {

// A tar whose usable samples were counted. Its positions count only those, and it gets to one by reading.
class CountedReader : public ShardReader {
 public:
  CountedReader(std::unique_ptr<ShardReader> reader, const Shard& shard) : reader_(std::move(reader)), shard_(shard) {}

  absl::StatusOr<std::optional<Record>> Next() override {
    ASSIGN_OR_RETURN(std::optional<Record> record, reader_->Next());
    if (record.has_value() != (position_ < shard_.samples)) {
      return BadInput(shard_.name, " has ", record ? "more" : "fewer", " usable samples than the ", shard_.samples,
                      " that it had when the run began. Restore the data, or resume with --amend.");
    }
    if (record) ++position_;
    return record;
  }

  int64_t position() const override { return position_; }

 private:
  std::unique_ptr<ShardReader> reader_;
  const Shard& shard_;
  int64_t position_ = 0;
};

}  // namespace

Lane::Lane(const LanePlan& plan, const DataCursor::Lane& start, Executor executor)
    : plan_(plan),
      index_(start.index() % kMostLanes),
      executor_(std::move(executor)),
      cursor_(start),
      schedule_(plan, index_),
      shard_(start.shard()),
      sample_(start.sample()),
      skips_{start.read(), start.skipped()} {
  StartReading();
}

void Lane::StartReading() {
  const auto task = std::make_shared<std::packaged_task<WindowResult()>>([this] { return ReadWindow(); });
  next_ = task->get_future();
  executor_([task] { (*task)(); });
}

absl::StatusOr<SkipCount> Lane::OpenWindow() {
  SkipCount skips;
  while (window_ == nullptr || cursor_.taken() == std::ssize(window_->records)) {
    if (window_ != nullptr) cursor_.set_taken(0);
    if (!next_.valid()) StartReading();
    ASSIGN_OR_RETURN(window_, next_.get());
    dealt_.clear();
    if (plan_.reads_ahead) StartReading();
    // A window that is opened again on a resume has been counted.
    if (cursor_.taken() == 0) skips.Add(window_->skips);
    cursor_.set_shard(window_->shard);
    cursor_.set_sample(window_->sample);
    cursor_.set_read(window_->skips_before.read);
    cursor_.set_skipped(window_->skips_before.skipped);
    if (plan_.amended) cursor_.set_taken(std::min(cursor_.taken(), std::ssize(window_->records)));
    if (cursor_.taken() > std::ssize(window_->records)) {
      return BadInput(
          LaneSchedule(plan_, index_).From(window_->shard).shard->name,
          " has fewer samples than when the checkpoint was saved. Restore the data, or resume with --amend.");
    }
  }
  return skips;
}

absl::StatusOr<Lane::Pick> Lane::Take() {
  ASSIGN_OR_RETURN(const SkipCount skips, OpenWindow());
  cursor_.set_taken(cursor_.taken() + 1);
  return Pick{window_, static_cast<size_t>(cursor_.taken() - 1), skips};
}

void Lane::Deal(const Demand& demand) {
  const int64_t size = std::ssize(window_->records);
  std::vector<int64_t> slots(cursor_.bucket_samples().begin(), cursor_.bucket_samples().end());
  // A resume keeps the deal, unless an amendment has changed the window. Then the window starts over.
  if (cursor_.taken() == 0 || slots.size() != plan_.buckets.size() || std::reduce(slots.begin(), slots.end()) != size) {
    slots = demand(size);
    cursor_.set_taken(0);
    cursor_.mutable_bucket_samples()->Assign(slots.begin(), slots.end());
    cursor_.clear_bucket_taken();
  }
  cursor_.mutable_bucket_taken()->Resize(static_cast<int>(slots.size()), 0);
  dealt_ = DealWindow(window_->aspect_ratios, plan_.buckets, slots, plan_.max_extra_crop);

  int64_t misfits = 0;
  for (const std::vector<DealtSample>& samples : dealt_)
    misfits += std::ranges::count(samples, false, &DealtSample::fits);
  // The short window at the end of an epoch says nothing about the data.
  if (size >= std::max<int64_t>(plan_.fewest_window_samples, 64) && 5 * misfits > size) {
    LOG_FIRST_N(WARNING, 1) << misfits << " of the " << size << " images of a shuffle window are far from the aspect "
                            << "ratio of their bucket, because the data is grouped by shape. Shuffle the data, raise "
                            << "data.buckets.window_steps, or make each group one of data.sources.";
  }
}

absl::StatusOr<Lane::Pick> Lane::TakeFor(int bucket, const Demand& demand) {
  ASSIGN_OR_RETURN(const SkipCount skips, OpenWindow());
  if (dealt_.empty()) Deal(demand);
  // An amendment may have changed the slots since the window was dealt. The nearest bucket that has a sample helps out.
  int from = -1;
  for (int other = 0; other < std::ssize(dealt_); ++other) {
    const bool has_sample = cursor_.bucket_taken(other) < std::ssize(dealt_[other]);
    if (has_sample && (from < 0 || std::abs(other - bucket) < std::abs(from - bucket))) from = other;
  }
  if (from < 0) return BadInput("the checkpoint's data cursor is damaged. Resume from an earlier checkpoint.");
  const DealtSample& sample = dealt_[from][cursor_.bucket_taken(from)];
  cursor_.set_bucket_taken(from, cursor_.bucket_taken(from) + 1);
  cursor_.set_taken(cursor_.taken() + 1);
  return Pick{window_, sample.index, skips, sample.is_repeat};
}

absl::StatusOr<bool> Lane::IsUsable(const Record& record) const {
  const ReadPlan& read_plan = plan_.layout->read_plan();
  // Only the part of an image that is shown is decoded, and the tallest and the widest bucket show all that any does.
  std::vector<Bucket> sizes = {SquareOf(plan_.context->config)};
  if (!plan_.buckets.empty()) sizes = {plan_.buckets.front(), plan_.buckets.back()};
  if (!plan_.buckets.empty() && read_plan.stores_latents) {
    ASSIGN_OR_RETURN(const double aspect_ratio, AspectRatioOf(record));
    sizes = {plan_.buckets[NearestBucket(plan_.buckets, aspect_ratio)]};
  }
  for (const Bucket& size : sizes) {
    ASSIGN_OR_RETURN(const auto facts,
                     FillRow(record, read_plan, *plan_.context, std::nullopt, EmptyBatch(1, read_plan, size), 0));
    if (!facts) return false;
  }
  return true;
}

absl::Status Lane::OpenSegment(SkipCounter& counter) {
  segment_ = schedule_.From(shard_);
  if (std::exchange(shard_, segment_.index) != segment_.index) sample_ = 0;
  sample_ = std::max(sample_, segment_.begin);
  const auto order = plan_.shuffle ? std::optional(Hash(Hash(plan_.seed, "samples"), segment_.epoch)) : std::nullopt;
  if (!plan_.counted || plan_.layout->can_seek()) {
    ASSIGN_OR_RETURN(reader_, plan_.layout->Open(*segment_.shard, sample_, order));
    return absl::OkStatus();
  }
  ASSIGN_OR_RETURN(reader_, plan_.layout->Open(*segment_.shard, 0, order));
  reader_ = std::make_unique<CountedReader>(std::move(reader_), *segment_.shard);
  // What is passed over belongs to another lane, or to an earlier window.
  const SkipCounter passed_over;
  while (reader_->position() < std::min(sample_, segment_.shard->samples)) RETURN_IF_ERROR(reader_->Next().status());
  counter.Exclude(passed_over.count());
  return absl::OkStatus();
}

absl::StatusOr<std::optional<Record>> Lane::NextOfSegment() {
  if (sample_ >= segment_.end) return std::nullopt;
  ASSIGN_OR_RETURN(std::optional<Record> record, reader_->Next());
  sample_ = reader_->position();
  // In looking for a usable sample, the reader may have gone on into the next lane's range.
  if (sample_ > segment_.end) return std::nullopt;
  return record;
}

// Data of which nothing is usable fails here, before all of it has been read in vain.
absl::Status Lane::CheckEmptySegments(int64_t segments, SkipCount skips) const {
  skips.Add(skips_);
  const SkipLog& log = plan_.context->skipped;
  const double share = plan_.context->config.max_skipped_share();
  // One damaged file may span several shards, and a lane may meet them all in a row.
  const double tolerated = std::clamp(share * static_cast<double>(plan_.shards.size()), 1.0, 64.0);
  if (static_cast<double>(segments) > tolerated) RETURN_IF_ERROR(log.CheckShare(skips, share));
  // After this many, each shard has been tried, but for odds of e^-30.
  if (segments > 30 * std::ssize(plan_.shards))
    return BadInput("data.url has no usable sample", plan_.context->filter.empty() ? "" : " that passes data.filter",
                    ". Skipped: ", log.Summary());
  return absl::OkStatus();
}

Lane::WindowResult Lane::ReadWindow() {
  SkipCounter counter;
  Window window = {.shard = shard_, .sample = sample_, .skips_before = skips_};
  int64_t segments = 0;
  int64_t bytes = 0;
  const auto has_room = [&] {
    const int64_t size = std::ssize(window.records);
    return size < plan_.window_samples && (bytes < plan_.window_bytes || size < plan_.fewest_window_samples);
  };
  while (has_room()) {
    if (reader_ == nullptr) RETURN_IF_ERROR(OpenSegment(counter));
    ASSIGN_OR_RETURN(std::optional<Record> record, NextOfSegment());
    if (!record) {
      reader_ = nullptr;
      sample_ = 0;
      ++shard_;
      if (window.records.empty()) RETURN_IF_ERROR(CheckEmptySegments(++segments, counter.count()));
      // A window that spanned epochs could put a sample into one batch twice.
      if (!window.records.empty() && schedule_.From(shard_).epoch != segment_.epoch) break;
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
  if (!plan_.buckets.empty()) {
    ASSIGN_OR_RETURN(window.aspect_ratios, AspectRatiosOf(window.records));
  }
  return std::make_shared<const Window>(std::move(window));
}

}  // namespace dalle2
