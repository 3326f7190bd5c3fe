#include "dalle2/data/loader/schedule.h"

#include <numeric>

#include "dalle2/base/hash.h"
#include "dalle2/data/shuffle.h"

namespace dalle2 {
namespace {

constexpr int kFewestLanes = 32;
constexpr int kMostRanks = 512;

std::vector<size_t> ShuffledShards(const LanePlan& plan, int64_t epoch) {
  std::vector<size_t> order(plan.shards.size());
  std::iota(order.begin(), order.end(), 0);
  if (plan.shuffle) Shuffle(order, Hash(Hash(plan.seed, "shards"), epoch));
  return order;
}

}  // namespace

int LaneOfSlot(int64_t slot, int64_t batch, int64_t global_batch, int lanes) {
  return static_cast<int>((slot * lanes + batch % lanes) / global_batch);
}

std::set<int> LanesOfSlots(const std::vector<int64_t>& slots, int64_t global_batch, int lanes) {
  std::set<int> found;
  for (const int64_t slot : slots) {
    const int last = LaneOfSlot(slot, lanes - 1, global_batch, lanes);
    for (int lane = LaneOfSlot(slot, 0, global_batch, lanes); lane <= last; ++lane) found.insert(lane);
  }
  return found;
}

int64_t SamplesBeforeLane(int lane, int64_t samples, int64_t global_batch, int lanes) {
  // In each round of `lanes` batches, each lane fills `global_batch` slots.
  const int64_t rounds = samples / (global_batch * lanes);
  int64_t count = rounds * global_batch * lane;
  int64_t left = samples - rounds * global_batch * lanes;
  for (int batch = 0; left > 0; ++batch, left -= global_batch) {
    const int64_t first_slot_of_lane = (lane * global_batch - batch + lanes - 1) / lanes;
    count += std::min(first_slot_of_lane, left);
  }
  return count;
}

int MostRanksOfALane(int64_t global_batch, int lanes, int ranks) {
  const int64_t share = global_batch / ranks;
  int64_t most = 1;
  for (int64_t lane = 0; lane < lanes; ++lane) {
    const int64_t first_slot = lane * global_batch / lanes;
    const int64_t last_slot = ((lane + 1) * global_batch - 1) / lanes;
    most = std::max(most, last_slot / share - first_slot / share + 1);
  }
  return static_cast<int>(most);
}

int UsualLanes(int64_t global_batch) {
  std::vector<int> divisors;
  for (int ranks = 1; ranks <= kMostRanks; ++ranks) {
    if (global_batch % ranks == 0) divisors.push_back(ranks);
  }
  const auto is_enough = [&](int lanes) {
    return lanes >= kFewestLanes &&
           std::ranges::all_of(divisors, [&](int ranks) { return MostRanksOfALane(global_batch, lanes, ranks) <= 2; });
  };
  return is_enough(kFewestLanes) ? kFewestLanes : *std::ranges::find_if(divisors, is_enough);
}

Segment LaneSchedule::From(int64_t index) {
  if (!plan_.counted) return Dealt(index);
  // An index is the epoch times the number of shards, plus the shard's place in the epoch.
  for (int64_t epoch = index / std::ssize(plan_.shards);; ++epoch) {
    if (std::exchange(epoch_, epoch) != epoch) segments_ = RangeOf(epoch);
    const auto found = std::ranges::lower_bound(segments_, index, {}, &Segment::index);
    if (found != segments_.end()) return *found;
  }
}

Segment LaneSchedule::Dealt(int64_t index) const {
  const int64_t count = std::ssize(plan_.shards);
  const int64_t place = index * plan_.lanes + lane_;
  const int64_t epoch = place / count;
  if (plan_.resample) return {index, epoch, &plan_.shards[Hash(Hash(plan_.seed, "resample"), place) % count]};
  // Unshuffled epochs still turn by one shard, so that no lane is left with the short shards for good.
  if (!plan_.shuffle) return {index, epoch, &plan_.shards[(place + (plan_.lanes > 1 ? epoch : 0)) % count]};
  return {index, epoch, &plan_.shards[ShuffledShards(plan_, epoch)[place % count]]};
}

std::vector<Segment> LaneSchedule::RangeOf(int64_t epoch) const {
  int64_t total = 0;
  for (const Shard& shard : plan_.shards) total += shard.samples;
  const auto start_of = [&](int lane) {
    return SamplesBeforeLane(lane, (epoch + 1) * total, plan_.global_batch, plan_.lanes) -
           SamplesBeforeLane(lane, epoch * total, plan_.global_batch, plan_.lanes);
  };
  const int64_t begin = start_of(lane_);
  const int64_t end = start_of(lane_ + 1);
  std::vector<Segment> segments;
  int64_t index = epoch * std::ssize(plan_.shards);
  int64_t offset = 0;
  std::vector<size_t> order = ShuffledShards(plan_, epoch);
  // Unshuffled epochs turn by a lane's share, so that no lane is left with a damaged range for good.
  const int64_t turn = plan_.shuffle ? 0 : epoch * (std::ssize(order) / plan_.lanes) % std::ssize(order);
  std::ranges::rotate(order, order.begin() + turn);
  for (const size_t number : order) {
    const Shard& shard = plan_.shards[number];
    // A shard with nothing usable goes with the sample after it. Some lane reads it, so that its faults are counted.
    const int64_t first = std::min(offset, total - 1);
    const int64_t last = std::max(offset + shard.samples - 1, first);
    if (begin < end && first < end && last >= begin) {
      segments.push_back(
          {index, epoch, &shard, std::max<int64_t>(begin - offset, 0), last < end ? INT64_MAX : end - offset});
    }
    offset += shard.samples;
    ++index;
  }
  return segments;
}

double ShareMissedInAnEpoch(const LanePlan& plan, const std::vector<int64_t>& sizes) {
  const double total = std::accumulate(sizes.begin(), sizes.end(), 0.0);
  // The first epoch's shards come first in each lane. Later ones can only repeat or make up for a few of them.
  std::vector<double> read(sizes.size());
  const std::array orders = {ShuffledShards(plan, 0), ShuffledShards(plan, 1)};
  for (int lane = 0; lane < plan.lanes; ++lane) {
    double left = total / plan.lanes;
    for (size_t place = lane; left > 0 && place < 2 * sizes.size(); place += plan.lanes) {
      const size_t number = orders[place / sizes.size()][place % sizes.size()];
      const auto size = static_cast<double>(sizes[number]);
      read[number] = std::max(read[number], std::min(size, left));
      left -= size;
    }
  }
  return std::max(1 - std::accumulate(read.begin(), read.end(), 0.0) / total, 0.0);
}

}  // namespace dalle2
