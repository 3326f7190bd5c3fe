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
#include "dalle2/data/loader/schedule.h"

namespace dalle2 {

// DataCursor.Lane.index counts the lanes of source s from s times this.
inline constexpr int kMostLanes = 65536;

struct Window {
  int64_t shard;  // Where it starts, as in DataCursor.Lane.
  int64_t sample;
  std::vector<Record> records;  // At least one of them can be used.
  SkipCount skips_before;       // Of the lane's earlier windows.
  SkipCount skips;              // While it was read. Images that fail to decode are found later.
};

class Lane {
 public:
  struct Pick {
    std::shared_ptr<const Window> window;
    size_t index;
    SkipCount skips;  // Those of the windows that this pick opened.
  };
  using Executor = std::function<void(std::function<void()>)>;

  // The next window is read on `executor` while this one is used. The executor must stop before the lane is destroyed.
  Lane(const LanePlan& plan, const DataCursor::Lane& start, Executor executor);

  absl::StatusOr<Pick> Take();
  const DataCursor::Lane& cursor() const { return cursor_; }

 private:
  using WindowResult = absl::StatusOr<std::shared_ptr<const Window>>;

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

  // Where reading stands. Only ReadWindow touches these.
  LaneSchedule schedule_;
  Segment segment_{};  // The one that `reader_` reads.
  int64_t shard_;
  int64_t sample_;
  SkipCount skips_;  // Of all earlier windows.
  std::unique_ptr<ShardReader> reader_;
};

}  // namespace dalle2
