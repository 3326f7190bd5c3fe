#include "dalle2/distributed/parallel/buckets.h"

namespace dalle2 {
namespace {

constexpr int64_t kParameterAlignment = 64;  // Elements: 256 bytes, as cuDNN and cuBLAS like.

int64_t RoundUp(int64_t value, int64_t multiple) { return (value + multiple - 1) / multiple * multiple; }

BucketPlan PlanBucket(const Network& network, BlockRange blocks, int parts, const Freezing& freezing, bool frozen) {
  BucketPlan plan = {.blocks = blocks, .frozen = frozen, .in_backward = false};
  for (size_t block = blocks.begin; block < blocks.end; ++block) {
    if (freezing.RunsBackward(block)) plan.in_backward = true;
    for (const NamedParameter& named : network.blocks()[block].parameters) {
      if (freezing.IsFrozen(named.name) == frozen) plan.places.push_back({named, block, 0});
    }
  }
  for (const bool decays : {true, false}) {
    for (BucketPlan::Place& place : plan.places) {
      if ((place.named.parameter->shape.size() >= 2) != decays) continue;
      place.offset = std::exchange(plan.used, plan.used + AlignedSize(*place.named.parameter));
    }
    plan.used = RoundUp(std::max<int64_t>(plan.used, 1), kRowLength);
    if (decays) plan.decaying = plan.used;
  }
  plan.length = RoundUp(plan.used, kRowLength * parts);
  return plan;
}

}  // namespace

int64_t AlignedSize(const Parameter& parameter) { return RoundUp(parameter.size(), kParameterAlignment); }

std::vector<BucketPlan> PlanBuckets(const Network& network, BlockRange blocks, int64_t bucket_bytes, int parts,
                                    const Freezing& freezing) {
  std::vector<BucketPlan> plans;
  int64_t bytes = 0;
  for (size_t begin = blocks.begin, end = begin + 1; end <= blocks.end; ++end) {
    for (const NamedParameter& named : network.blocks()[end - 1].parameters) bytes += 4 * named.parameter->size();
    // The first one's message leaves last, and is the only one that backward cannot hide. So it is small.
    if (bytes < (plans.empty() ? bucket_bytes / 16 : bucket_bytes) && end < blocks.end) continue;
    const BucketPlan trained = PlanBucket(network, {begin, end}, parts, freezing, /*frozen=*/false);
    const BucketPlan frozen = PlanBucket(network, {begin, end}, parts, freezing, /*frozen=*/true);
    if (!trained.places.empty() || frozen.places.empty()) plans.push_back(trained);
    if (!frozen.places.empty()) plans.push_back(frozen);
    begin = end;
    bytes = 0;
  }
  return plans;
}

}  // namespace dalle2
