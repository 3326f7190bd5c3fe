// How the parameters of a range of blocks lie in flat buffers. A bucket is one buffer, and one message.
#pragma once

#include <vector>

#include "dalle2/distributed/parallel/pipeline.h"
#include "dalle2/nn/freezing.h"
#include "dalle2/nn/network.h"

namespace dalle2 {

// The lengths of a bucket's parts, and of each rank's shard, are multiples of it. The padding stays zero.
inline constexpr int64_t kRowLength = 1024;

struct BucketPlan {
  struct Place {
    NamedParameter named;
    size_t block;
    int64_t offset;
  };

  BlockRange blocks;
  std::vector<Place> places;  // In the order of the blocks and their parameters.
  int64_t decaying = 0;       // Those of two dimensions or more come first, up to here.
  int64_t used = 0;           // The others end here, whatever the number of ranks.
  int64_t length = 0;
  bool frozen = false;      // Its parameters have no gradients and no optimizer state.
  bool in_backward = true;  // Whether backward runs any of its blocks.
};

// The room that a parameter takes in a flat buffer, so that the next one is aligned.
int64_t AlignedSize(const Parameter& parameter);

// Neighbouring blocks share a bucket until it has `bucket_bytes`. Each can be cut into `parts` equal ones.
// The frozen parameters of those blocks have a second bucket, which follows that of the trained ones, if there are any.
std::vector<BucketPlan> PlanBuckets(const Network& network, BlockRange blocks, int64_t bucket_bytes, int parts,
                                    const Freezing& freezing = {});

}  // namespace dalle2
