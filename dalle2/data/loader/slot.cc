#include "dalle2/data/loader/slot.h"

#include "dalle2/base/hash.h"
#include "dalle2/base/status.h"
#include "dalle2/data/sample.h"

namespace dalle2 {
namespace {

// A stored latent has the size of its image's nearest bucket. Pixels can be cropped to any.
bool CanFill(const Slot& slot, double aspect_ratio) {
  return !slot.plan->layout->read_plan().stores_latents ||
         NearestBucket(slot.plan->buckets, aspect_ratio) == slot.bucket;
}

// Gives nothing if the record cannot be used. `aspect_ratio` matters only with buckets.
absl::StatusOr<std::optional<FilledSlot>> TryRecord(const Slot& slot, const Record& record, double aspect_ratio,
                                                    std::optional<uint64_t> seed, const TensorMap& batch) {
  const LanePlan& plan = *slot.plan;
  if (!plan.buckets.empty() && !CanFill(slot, aspect_ratio)) return std::nullopt;
  ASSIGN_OR_RETURN(const auto facts, FillRow(record, plan.layout->read_plan(), *plan.context, seed, batch, slot.row));
  if (!facts) return std::nullopt;
  if (plan.buckets.empty()) return FilledSlot();
  return FilledSlot{.cropped = CroppedShare(aspect_ratio, plan.buckets[slot.bucket].aspect_ratio())};
}

absl::StatusOr<std::optional<FilledSlot>> TryInWindow(const Slot& slot, size_t index, std::optional<uint64_t> seed,
                                                      const TensorMap& batch) {
  const Window& window = *slot.pick.window;
  const double aspect_ratio = window.aspect_ratios.empty() ? 1 : window.aspect_ratios[index];
  return TryRecord(slot, window.records[index], aspect_ratio, seed, batch);
}

// The window's samples in the order in which they stand in for the pick. With buckets, the nearer shapes come first.
std::vector<size_t> Substitutes(const Slot& slot) {
  const Window& window = *slot.pick.window;
  const size_t size = window.records.size();
  std::vector<size_t> order(size);
  for (size_t i = 0; i < size; ++i) order[i] = (slot.pick.index + size / 2 + i) % size;
  if (slot.plan->buckets.empty()) return order;
  std::ranges::stable_sort(order, {}, [&](size_t index) {
    return std::abs(NearestBucket(slot.plan->buckets, window.aspect_ratios[index]) - slot.bucket);
  });
  return order;
}

// For a window that has no stored latent of the slot's bucket: the first that a random shard has. The rarer the bucket,
// the longer this reads, and the more seldom it is needed.
absl::StatusOr<std::optional<FilledSlot>> SearchShards(const Slot& slot, const TensorMap& batch) {
  const LanePlan& plan = *slot.plan;
  const uint64_t seed = Hash(Hash(plan.seed, "search"), slot.ordinal);
  for (size_t i = 0; i < plan.shards.size(); ++i) {
    const Shard& shard = plan.shards[(seed % plan.shards.size() + i) % plan.shards.size()];
    ASSIGN_OR_RETURN(const std::unique_ptr<ShardReader> reader, plan.layout->Open(shard, 0, seed));
    for (;;) {
      ASSIGN_OR_RETURN(const std::optional<Record> record, reader->Next());
      if (!record) break;
      ASSIGN_OR_RETURN(const double aspect_ratio, AspectRatioOf(*record));
      ASSIGN_OR_RETURN(const auto filled, TryRecord(slot, *record, aspect_ratio, slot.augment_seed, batch));
      if (filled) return filled;
    }
  }
  return std::nullopt;
}

absl::StatusOr<std::optional<FilledSlot>> TrySubstitutes(const Slot& slot, const TensorMap& batch) {
  const std::vector<size_t> substitutes = Substitutes(slot);
  // Damage may lie outside the centre that was tried when the window was read, so the last round takes the centre.
  for (const std::optional<uint64_t> seed : {slot.augment_seed, std::optional<uint64_t>()}) {
    for (const size_t index : substitutes) {
      ASSIGN_OR_RETURN(const auto filled, TryInWindow(slot, index, seed, batch));
      if (filled) return filled;
    }
  }
  if (slot.plan->buckets.empty() || !slot.plan->layout->read_plan().stores_latents) return std::nullopt;
  return SearchShards(slot, batch);
}

}  // namespace

absl::StatusOr<FilledSlot> FillSlot(const Slot& slot, const TensorMap& batch) {
  const SkipCounter counter;
  ASSIGN_OR_RETURN(std::optional<FilledSlot> filled, TryInWindow(slot, slot.pick.index, slot.augment_seed, batch));
  bool is_repeat = slot.pick.is_repeat;
  if (!filled) {
    ASSIGN_OR_RETURN(filled, TrySubstitutes(slot, batch));
    is_repeat =
        is_repeat || (!slot.plan->buckets.empty() && !CanFill(slot, slot.pick.window->aspect_ratios[slot.pick.index]));
  }
  if (!filled)
    return BadInput("files of data.url went away while they were read. Skipped: ",
                    slot.plan->context->skipped.Summary());
  filled->is_repeat = is_repeat;
  filled->skips = slot.pick.skips;
  filled->skips.Add(counter.count());
  return *filled;
}

}  // namespace dalle2
