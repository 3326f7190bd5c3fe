// A pipeline stage is a range of the blocks. These are pure functions, but for the one that moves values between
// stages.
#pragma once

#include <string>
#include <vector>

#include "dalle2/distributed/comm/communicator.h"
#include "dalle2/nn/network.h"

namespace dalle2 {

struct BlockRange {
  size_t begin;
  size_t end;
};

// The ranges whose largest cost is least. There must be at least a block for each stage.
std::vector<BlockRange> BalanceStages(const std::vector<double>& block_costs, int stages);

// What the blocks before `cut` write, and the rest read or the network gives out.
std::vector<std::string> TensorsCrossingBoundary(const Network& network, size_t cut);

struct Action {
  enum class Kind { kForward, kBackward, kExchangeWithPrevious, kExchangeWithNext };
  static constexpr int kNone = -1;

  Kind kind;
  int micro_batch = kNone;  // That it computes, or sends.
  int receives = kNone;
};

// One forward, one backward (Narayanan et al., 2021): stage s never holds more than stages - s micro-batches.
// An exchange is mirrored by the neighbour's, so it may block.
std::vector<Action> Schedule(int stage, int stages, int micro_batches);

// Moves `names` out of `*out` to the peer, and the peer's into `*in`. Either may be null, and a name may be absent.
void ExchangeValues(Communicator& pipeline, int peer, const std::vector<std::string>& names, at::Device device,
                    TensorMap* out, TensorMap* in);

}  // namespace dalle2
