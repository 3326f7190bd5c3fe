// A lane is one endless, shuffled stream of samples. A tar stream cannot seek, so a run reads its shards in a fixed
// number of lanes, whatever the number of ranks, and a rank reads only the lanes that fill its rows of the batch.
//
// Each epoch is a permutation of the shards. The epochs are put end to end, and dealt out to the lanes like cards.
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

namespace dalle2 {

// All that decides which samples the lanes of one source give.
struct LanePlan {
  const Layout* layout;
  const DataContext* context;
  std::vector<Shard> shards;
  int source = 0;  // Its place in a mix.
  double weight = 1;
  uint64_t seed = 0;
  int lanes = 1;
  int64_t window_samples = 1;
  int64_t window_bytes = 1;
  bool shuffle = true;
  bool resample = false;
};

// The lane that fills `slot` of batch number `batch`. Lanes fill runs of slots and get equal shares over time. If the
// number of ranks divides the number of lanes, each lane feeds one rank.
int LaneOfSlot(int64_t slot, int64_t batch, int64_t global_batch, int lanes);

// DataCursor.Lane.index counts the lanes of source s from s times this.
inline constexpr int kMostLanes = 65536;

struct Window {
  int64_t shard;  // Where it starts, as in DataCursor.Lane.
  int64_t sample;
  std::vector<Record> records;  // At least one of them can be used.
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

  void ReadAhead();
  WindowResult ReadWindow();
  absl::StatusOr<bool> IsUsable(const Record& record) const;
  int64_t Epoch(int64_t shard) const;
  const Shard& ShardAt(int64_t shard) const;

  const LanePlan& plan_;
  const int index_;
  Executor executor_;
  DataCursor::Lane cursor_;
  std::shared_ptr<const Window> window_;
  std::future<WindowResult> next_;

  // Where reading stands. Only ReadWindow touches these.
  int64_t shard_;
  int64_t sample_;
  SkipCount skips_;  // Of all earlier windows.
  std::unique_ptr<ShardReader> reader_;
};

}  // namespace dalle2
