// Which samples each lane reads, and in which order. It is a pure function of the plan.
//
// Each epoch is a permutation of the shards. There are two ways to share it out:
//   - If the samples of each shard are known, the shards are put end to end and cut into one range for each lane. A
//     range is as long as the number of the epoch's slots that its lane fills, so an epoch has each sample once.
//   - Otherwise the epochs are put end to end, and whole shards are dealt out to the lanes like cards. A lane with
//     short shards then reaches the next epoch early.
#pragma once

#include <cstdint>
#include <set>
#include <vector>

#include "dalle2/data/buckets.h"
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
  int64_t first_batch = 0;   // Batches that the run had taken when this order began.
  int64_t global_batch = 1;  // At that time. A later batch size fills its slots from the same lanes.
  int lanes = 1;
  int64_t window_samples = 1;
  int64_t window_bytes = 1;
  bool shuffle = true;
  bool resample = false;
  bool counted = false;  // Each shard's `samples` is set, and epochs are cut into ranges.
  bool reads_ahead = true;
  bool amended = false;  // As in Reading.

  // Only with aspect buckets. See bucket_order.h.
  std::vector<Bucket> buckets;
  std::vector<int64_t> bucket_samples;  // From CountBuckets.
  int64_t fewest_window_samples = 0;    // It overrules window_bytes.
  double max_extra_crop = 1;
};

// The lane that fills `slot` of batch number `batch`. Lanes fill runs of slots and get equal shares over time. If the
// number of ranks divides the number of lanes, each lane feeds one rank.
int LaneOfSlot(int64_t slot, int64_t batch, int64_t global_batch, int lanes);

// The lanes that fill these slots, in one batch or another.
std::set<int> LanesOfSlots(const std::vector<int64_t>& slots, int64_t global_batch, int lanes);

// How many of a run's first `samples` the lanes before `lane` give.
int64_t SamplesBeforeLane(int lane, int64_t samples, int64_t global_batch, int lanes);

// The most ranks that any one lane feeds, if they have equal ranges of the batch. Each of them reads all of the lane's
// bytes.
int MostRanksOfALane(int64_t global_batch, int lanes, int ranks);
// The fewest lanes, and at least 32, with which that is at most two on any number of ranks up to 512.
int UsualLanes(int64_t global_batch);

// A lane's turn at one shard.
struct Segment {
  int64_t index;  // It grows along the lane's sequence.
  int64_t epoch;
  const Shard* shard;
  int64_t begin = 0;  // Positions in the shard.
  int64_t end = INT64_MAX;
};

class LaneSchedule {
 public:
  // `plan` must outlive it.
  LaneSchedule(const LanePlan& plan, int lane) : plan_(plan), lane_(lane) {}

  // The lane's first segment with this index or a higher one.
  Segment From(int64_t index);

 private:
  Segment Dealt(int64_t index) const;
  std::vector<Segment> RangeOf(int64_t epoch) const;

  const LanePlan& plan_;
  const int lane_;
  int64_t epoch_ = -1;
  std::vector<Segment> segments_;  // Of that epoch.
};

// If shards of these sizes are dealt out: the share of the data that the first epoch's worth of samples leaves out.
double ShareMissedInAnEpoch(const LanePlan& plan, const std::vector<int64_t>& sizes);

}  // namespace dalle2
