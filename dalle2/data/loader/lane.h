// A lane is one endless, shuffled stream of samples. A tar stream cannot seek, so a run reads its shards in a fixed
// number of lanes, whatever the number of ranks, and a rank reads only the lanes that fill its rows of the batch.
//
// schedule.h says which shards a lane reads.
// A lane reads its shards in windows, which are its shuffle buffers, and hands each window out in a shuffled order.
//
// Protocol:
//   1. The constructor starts to read the window at the cursor, on the executor.
//   2. One thread calls Take() for each sample. When a window is used up, Take() waits for the next one, and starts to
//      read the one after that. At most one ReadWindow() runs at a time.
//   3. After any Take(), cursor() names the window's first record and how many samples were taken from the window.
//      A lane that is made from this cursor goes on with the same samples.
// With aspect buckets, TakeFor() replaces Take(). It deals each window out to the buckets, as bucket_order.h describes,
// and the cursor also says how many samples each bucket got and took.
// Errors and skipped samples count only when their window is taken, so reading ahead never decides whether a run stops.
#pragma once

#include <cstdint>
#include <functional>
#include <future>
#include <memory>
#include <vector>

#include "absl/status/statusor.h"
#include "dalle2/config/checkpoint.pb.h"
#include "dalle2/data/layout.h"
#include "dalle2/data/loader/bucket_order.h"
#include "dalle2/data/loader/schedule.h"

namespace dalle2 {

// DataCursor.Lane.index counts the lanes of source s from s times this.
inline constexpr int kMostLanes = 65536;

struct Window {
  int64_t shard;  // Where it starts, as in DataCursor.Lane.
  int64_t sample;
  std::vector<Record> records;        // At least one of them can be used.
  std::vector<double> aspect_ratios;  // Of each record, with buckets.
  SkipCount skips_before;             // Of the lane's earlier windows.
  SkipCount skips;                    // While it was read. Images that fail to decode are found later.
};

class Lane {
 public:
  struct Pick {
    std::shared_ptr<const Window> window;
    size_t index;
    SkipCount skips;         // Those of the windows that this pick opened.
    bool is_repeat = false;  // It stands in for a sample that did not fit the bucket.
  };
  // How many of the lane's next `samples` slots, this one included, each bucket has.
  using Demand = std::function<std::vector<int64_t>(int64_t samples)>;
  using Executor = std::function<void(std::function<void()>)>;

  // The next window is read on `executor` while this one is used. The executor must stop before the lane is destroyed.
  Lane(const LanePlan& plan, const DataCursor::Lane& start, Executor executor);

  absl::StatusOr<Pick> Take();
  absl::StatusOr<Pick> TakeFor(int bucket, const Demand& demand);
  const DataCursor::Lane& cursor() const { return cursor_; }

 private:
  using WindowResult = absl::StatusOr<std::shared_ptr<const Window>>;

  // Moves on until the window has a sample left. It returns the skips of the windows that it opened.
  absl::StatusOr<SkipCount> OpenWindow();
  void Deal(const Demand& demand);
  void StartReading();
  WindowResult ReadWindow();
  absl::StatusOr<bool> IsUsable(const Record& record) const;
  absl::Status OpenSegment(SkipCounter& counter);
  absl::StatusOr<std::optional<Record>> NextOfSegment();
  absl::Status CheckEmptySegments(int64_t segments, SkipCount skips) const;

  const LanePlan& plan_;
  const int index_;
  Executor executor_;
  DataCursor::Lane cursor_;
  std::shared_ptr<const Window> window_;
  std::future<WindowResult> next_;
  std::vector<std::vector<DealtSample>> dealt_;  // The window's samples of each bucket. Empty until it is dealt.

  // Where reading stands. Only ReadWindow touches these.
  LaneSchedule schedule_;
  Segment segment_{};  // The one that `reader_` reads.
  int64_t shard_;
  int64_t sample_;
  SkipCount skips_;  // Of all earlier windows.
  std::unique_ptr<ShardReader> reader_;
};

}  // namespace dalle2
