// A stream cannot seek, so shards are read in a fixed number of lanes, and a rank reads the lanes that feed it.
//
// Each epoch is a permutation of the shards. The epochs are put end to end, and dealt out to the lanes like cards.
// A lane reads its shards in windows, and hands each window out in a shuffled order.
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
};

class Lane {
 public:
  struct Pick {
    std::shared_ptr<const Window> window;
    size_t index;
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
  std::unique_ptr<ShardReader> reader_;
};

}  // namespace dalle2
